//! Keeps helper threads off the core of the thread that they help.
//!
//! Linux often wakes a thread on its waker's core, and can take tens of milliseconds to move it to an idle one.
//! Other systems are left to their schedulers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Where the latest job was opened. It outlasts the job, because a helper on that core may not run until then.
static CLAIMED: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn claim_core() {
    if let Some(core) = current_core().filter(|&core| core != CLAIMED.load(Relaxed)) {
        CLAIMED.store(core, Relaxed);
    }
}

/// Moves this thread to another core that it may use, if it is on the claimed one. It is not pinned there.
pub fn leave_claimed_core() {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if let Some(core) = current_core().filter(|&core| core == CLAIMED.load(Relaxed)) {
        let size = size_of::<libc::cpu_set_t>();
        // SAFETY: the sets are plain bits, `size` bytes long, and have a bit for `core`. An empty one is refused.
        unsafe {
            let mut allowed: libc::cpu_set_t = std::mem::zeroed();
            if core < 8 * size && libc::sched_getaffinity(0, size, &mut allowed) == 0 {
                let mut others = allowed;
                libc::CPU_CLR(core, &mut others);
                libc::sched_setaffinity(0, size, &others);
                libc::sched_setaffinity(0, size, &allowed);
            }
        }
    }
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn current_core() -> Option<usize> {
    // SAFETY: it takes nothing, and gives -1 if it fails.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn current_core() -> Option<usize> {
    None
}
