//! Hints to the processor's caches. They take any address, valid or not.

pub const CACHE_LINE: usize = 64;

macro_rules! hint {
    ($address:expr, $x86:ident, $arm:literal) => {{
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86 }>($address.cast())
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::asm!($arm, in(reg) $address, options(nostack, readonly, preserves_flags))
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = $address;
    }};
}

/// Asks for a cache line to be brought to L2.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    hint!(address, _MM_HINT_T1, "prfm pldl2keep, [{0}]")
}

/// Asks for a cache line to be brought to L1, for use within a microsecond or so.
#[inline(always)]
pub fn prefetch_near<T>(address: *const T) {
    hint!(address, _MM_HINT_T0, "prfm pldl1keep, [{0}]")
}
