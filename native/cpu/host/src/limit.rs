//! A bound on the memory that is mapped for large blocks.
//!
//! Linux grants mappings that it cannot back, and kills the whole process when they are filled. Refusing them
//! first makes that an error of one call.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static LIMIT: LazyLock<AtomicUsize> = LazyLock::new(|| system_limit().unwrap_or(usize::MAX).into());
static CLAIMED: AtomicUsize = AtomicUsize::new(0);

/// Replaces the default, which on Linux is the container's memory, or else the machine's with its swap.
pub fn set_memory_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// Bytes that count against the limit until it is dropped.
pub(crate) struct Claim(usize);

impl Claim {
    pub fn new(bytes: usize) -> Option<Claim> {
        let limit = LIMIT.load(Relaxed);
        let add = |claimed: usize| claimed.checked_add(bytes).filter(|&total| total <= limit);
        CLAIMED.fetch_update(Relaxed, Relaxed, add).ok().map(|_| Claim(bytes))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

fn system_limit() -> Option<usize> {
    let read = |path| std::fs::read_to_string(path).ok();
    let meminfo = read("/proc/meminfo")?;
    let kibibytes = |field| meminfo.split_whitespace().skip_while(|&word| word != field).nth(1)?.parse::<usize>().ok();
    let machine = (kibibytes("MemTotal:")? + kibibytes("SwapTotal:")?).saturating_mul(1024);
    let cgroups = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    cgroups.into_iter().filter_map(|path| read(path)?.trim().parse().ok()).chain([machine]).min()
}
