//! Gives the GPUs' pooled memory back once nothing has been freed for a while. Its thread then ends.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use excubecl_gpu::Gpu;

use super::{FIRST_SHARED, OPEN};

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
    // A caller that is waiting for a slow device frees nothing, yet will want the pool again.
    while HAS_NEWS.swap(false, SeqCst) || OPEN.read().values().any(|gpu| gpu.is_busy()) {
        std::thread::sleep(IDLE_PERIOD);
    }
    // Whatever is freed from here on starts another.
    IS_AWAKE.store(false, SeqCst);
    sweep();
}

/// Errors are ignored: a lost device has nothing to give back, and its next user is told.
pub(super) fn sweep() {
    // Between calls, a shared device's queue is the app's alone.
    visit_shared(|gpu| _ = gpu.trim_finished());
    // Trimming waits for the device, which is too long to hold the lock.
    let own: Vec<_> = OPEN.read().range(..FIRST_SHARED).map(|(_, gpu)| gpu.clone()).collect();
    own.iter().for_each(|gpu| _ = gpu.trim());
}

/// Borrows them under the lock, which `unshare` waits for. It would take a clone for a sign that the app uses one.
pub(super) fn visit_shared(visit: impl Fn(&Gpu)) {
    OPEN.read().range(FIRST_SHARED..).for_each(|(_, gpu)| visit(gpu));
}
