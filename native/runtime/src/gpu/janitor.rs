//! Gives the GPUs' pooled memory back once nothing has been freed for a while. Its thread then ends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

/// As long as host memory waits.
const IDLE_PERIOD: Duration = Duration::from_secs(2);

static IS_AWAKE: AtomicBool = AtomicBool::new(false);
static HAS_NEWS: AtomicBool = AtomicBool::new(false);

/// Called whenever memory goes to a pool.
pub fn notify() {
    HAS_NEWS.store(true, SeqCst);
    if !IS_AWAKE.swap(true, SeqCst) && std::thread::Builder::new().name("excubecl-pools".into()).spawn(watch).is_err() {
        IS_AWAKE.store(false, SeqCst);
    }
}

fn watch() {
    while HAS_NEWS.swap(false, SeqCst) {
        std::thread::sleep(IDLE_PERIOD);
    }
    // Whatever is freed from here on starts another.
    IS_AWAKE.store(false, SeqCst);
    let gpus: Vec<_> = super::OPEN.read().values().cloned().collect();
    // A lost device has nothing to give back, and its next user is told.
    gpus.iter().for_each(|gpu| _ = gpu.trim());
}
