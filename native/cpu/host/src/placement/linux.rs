//! Moves a thread by narrowing its affinity for a moment.

use std::ffi::c_ulong;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const WORD: usize = c_ulong::BITS as usize;

/// A bit for each core, as the kernel lays them out.
type Cores = [c_ulong; 1024 / WORD];

const EVERY_CORE: Cores = [c_ulong::MAX; 1024 / WORD];

/// Where the latest job was opened. It outlasts the job, because a helper on that core may not run until then.
static CLAIMED: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn claim_core() {
    if let Some(core) = current_core().filter(|&core| core != CLAIMED.load(Relaxed)) {
        CLAIMED.store(core, Relaxed);
    }
}

/// Moves this thread to another core that it may use, if it is on the claimed one. It is not pinned there.
pub fn leave_claimed_core() {
    if let Some(core) = current_core().filter(|&core| core == CLAIMED.load(Relaxed)) {
        leave(core, allowed_cores, ask_for);
    }
}

fn leave(core: usize, allowed_cores: impl Fn() -> Option<Cores>, ask_for: impl Fn(&Cores)) {
    let Some(allowed) = allowed_cores().filter(|_| core < 1024) else { return };
    let mut others = allowed;
    others[core / WORD] &= !(1 << (core % WORD));
    if others.iter().all(|&word| word == 0) {
        return;
    }
    ask_for(&others);
    // Since 6.2, Linux holds a thread to what it last asked for, even after its cpuset grows. So it asks for its
    // former cores only if something other than the cpuset, such as `taskset`, kept it to them.
    ask_for(&EVERY_CORE);
    if allowed_cores() != Some(allowed) {
        ask_for(&allowed);
    }
}

fn current_core() -> Option<usize> {
    // SAFETY: it takes nothing, and gives -1 if it fails.
    unsafe { libc::sched_getcpu() }.try_into().ok()
}

fn allowed_cores() -> Option<Cores> {
    let mut cores = [0; _];
    // SAFETY: the call writes no more bytes than it is told of, and any bits are valid.
    (unsafe { libc::sched_getaffinity(0, size_of::<Cores>(), cores.as_mut_ptr().cast()) } == 0).then_some(cores)
}

fn ask_for(cores: &Cores) {
    // SAFETY: the call reads no more bytes than it is told of.
    unsafe { libc::sched_setaffinity(0, size_of::<Cores>(), cores.as_ptr().cast()) };
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn cores(bits: c_ulong) -> Cores {
        std::array::from_fn(|word| if word == 0 { bits } else { 0 })
    }

    /// Leaves core 0 on a model of the kernel, and gives the thread's cores once its cpuset has grown to eight.
    fn after_growth(cpuset: c_ulong, asked: c_ulong) -> c_ulong {
        let asked = Cell::new(asked);
        leave(0, || Some(cores(cpuset & asked.get())), |cores| asked.set(cores[0]));
        asked.get() & 0xff
    }

    #[test]
    fn a_helper_grows_with_its_cpuset() {
        assert_eq!(after_growth(0b1, c_ulong::MAX), 0xff);
        assert_eq!(after_growth(0b11, c_ulong::MAX), 0xff);
    }

    #[test]
    fn a_helper_keeps_to_the_cores_that_its_program_was_given() {
        assert_eq!(after_growth(0b1111, 0b1), 0b1);
        assert_eq!(after_growth(0b1111, 0b101), 0b101);
    }

    #[test]
    fn leaving_a_core_keeps_the_real_mask() {
        let before = allowed_cores();
        assert!(before.is_some());
        leave(current_core().unwrap(), allowed_cores, ask_for);
        assert_eq!(allowed_cores(), before);
    }
}
