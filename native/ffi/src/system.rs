//! The library's version, features, threads and memory.

use std::ffi::{c_char, c_int};

use excubecl_runtime::{Error, MemoryStats};

use crate::call::{put, status};
use crate::types::{self, ex_cubecl_device_t};

/// The library has the functions for named kernels, commands and pipelines.
pub const EX_CUBECL_FEATURE_JIT: u32 = 1;
/// The library can use a GPU, and has the functions for textures.
pub const EX_CUBECL_FEATURE_GPU: u32 = 2;

#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// The `EX_CUBECL_FEATURE_` bits of this build.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_features() -> u32 {
    let jit = if cfg!(feature = "jit") { EX_CUBECL_FEATURE_JIT } else { 0 };
    jit | if cfg!(feature = "gpu") { EX_CUBECL_FEATURE_GPU } else { 0 }
}

/// Sets how many threads share a CPU kernel, the caller's included. The default is one for each core. It must come
/// before the first program is loaded or kernel is run.
#[unsafe(no_mangle)]
pub extern "C" fn ex_cubecl_set_threads(count: usize) -> c_int {
    status(|| match count {
        1..=1024 if excubecl_runtime::set_thread_count(count) => Ok(()),
        1..=1024 => Err(Error::invalid("the threads have already been chosen")),
        _ => Err(Error::invalid(format!("expected 1 to 1024 threads, got {count}"))),
    })
}

/// Gives the bytes of a device that tensors and running programs hold, and those that are kept for reuse. Mapped and
/// wrapped memory is in neither.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ex_cubecl_memory(device: ex_cubecl_device_t, live: *mut usize, pooled: *mut usize) -> c_int {
    status(|| {
        let device = types::device(device)?;
        let stats = MemoryStats::all().into_iter().find(|stats| stats.device == device);
        let (live_bytes, pooled_bytes) = stats.map_or((0, 0), |stats| (stats.live_bytes, stats.pooled_bytes));
        // SAFETY: the header's contract for pointers.
        unsafe { put(live, live_bytes, "live").and(put(pooled, pooled_bytes, "pooled")) }
    })
}
