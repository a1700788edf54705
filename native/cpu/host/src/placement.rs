//! Keeps a helper thread off the core of the thread that it helps.
//!
//! Linux often wakes a thread on its waker's core, and can take tens of milliseconds to move it to an idle one.
//! Other systems are left to their schedulers.

#[derive(Clone, Copy)]
pub struct Core(#[cfg(any(target_os = "linux", target_os = "android"))] i32);

#[cfg(any(target_os = "linux", target_os = "android"))]
impl Core {
    pub fn current() -> Core {
        // SAFETY: it takes nothing, and gives -1 if it fails.
        Core(unsafe { libc::sched_getcpu() })
    }

    /// Moves this thread to another core that it may use, if it is on this one. It is not pinned there.
    pub fn leave(self) {
        let size = size_of::<libc::cpu_set_t>();
        let Some(core) = usize::try_from(self.0).ok().filter(|&core| core < 8 * size) else { return };
        if Core::current().0 != self.0 {
            return;
        }
        // SAFETY: the sets are plain bits, `size` bytes long, and have a bit for `core`. An empty one is refused.
        unsafe {
            let mut allowed: libc::cpu_set_t = std::mem::zeroed();
            if libc::sched_getaffinity(0, size, &mut allowed) == 0 {
                let mut others = allowed;
                libc::CPU_CLR(core, &mut others);
                libc::sched_setaffinity(0, size, &others);
                libc::sched_setaffinity(0, size, &allowed);
            }
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
impl Core {
    pub fn current() -> Core {
        Core()
    }

    pub fn leave(self) {}
}
