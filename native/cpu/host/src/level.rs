//! The instruction set that kernels use: the host's widest, unless it is capped.

use std::sync::LazyLock;

use fearless_simd::Level;

struct Levels {
    available: Vec<Level>,
    chosen: Level,
}

static LEVELS: LazyLock<Levels> = LazyLock::new(|| {
    let mut available = vec![Level::new()];
    #[cfg(target_arch = "x86_64")]
    available.extend([Level::new().as_avx2().map(Level::Avx2), Some(Level::baseline())].into_iter().flatten());
    available.dedup_by_key(|level| level_name(*level));
    let cap = std::env::var("EXCUBECL_SIMD").unwrap_or_default();
    let chosen = available.iter().copied().find(|&level| level_name(level) == cap).unwrap_or(available[0]);
    Levels { available, chosen }
});

/// Every level that this host can run and that has code of its own, widest first.
pub fn levels() -> &'static [Level] {
    &LEVELS.available
}

/// The level in use. The variable `EXCUBECL_SIMD` caps it.
#[inline]
pub fn level() -> Level {
    LEVELS.chosen
}

/// `avx512`, `avx2`, `sse2`, `neon` or `scalar`.
pub fn level_name(level: Level) -> &'static str {
    match level {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512(_) => "avx512",
        #[cfg(target_arch = "x86_64")]
        Level::Avx2(_) => "avx2",
        #[cfg(target_arch = "x86_64")]
        Level::Sse4_2(_) | Level::Sse2(_) => "sse2",
        #[cfg(target_arch = "aarch64")]
        Level::Neon(_) => "neon",
        _ => "scalar",
    }
}

/// As `fearless_simd::dispatch!`, but with one copy of the code, not two, for x86 processors older than AVX2.
#[cfg(target_arch = "x86_64")]
#[macro_export]
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {{
        use $crate::fearless_simd::{Level, Simd};
        match $level {
            Level::Avx512($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            level => $crate::dispatch_narrow!(level, $simd => $body),
        }
    }};
}

/// As [`dispatch!`], for code that is written for vectors of at most 32 bytes. AVX-512 shares AVX2's copy of it.
#[cfg(target_arch = "x86_64")]
#[macro_export]
macro_rules! dispatch_narrow {
    ($level:expr, $simd:ident => $body:expr) => {{
        use $crate::fearless_simd::{Level, Simd};
        let level: Level = $level;
        match level.as_avx2() {
            Some($simd) => $simd.vectorize(
                #[inline(always)]
                || $body,
            ),
            None => {
                let $simd = level.as_sse2().expect("x86-64 includes SSE2");
                $simd.vectorize(
                    #[inline(always)]
                    || $body,
                )
            }
        }
    }};
}

/// Runs `$body` with `$simd` as the token of the level, compiled for that level.
#[cfg(not(target_arch = "x86_64"))]
#[macro_export]
macro_rules! dispatch {
    ($level:expr, $simd:ident => $body:expr) => {
        $crate::fearless_simd::dispatch!($level, $simd => $body)
    };
}

/// Vectors are narrow on every other processor.
#[cfg(not(target_arch = "x86_64"))]
#[macro_export]
macro_rules! dispatch_narrow {
    ($($arguments:tt)*) => {
        $crate::dispatch!($($arguments)*)
    };
}

/// Whether the vectors of [`level`] multiply and add with one rounding.
pub fn has_fused_multiply_add() -> bool {
    matches!(level_name(level()), "avx512" | "avx2" | "neon")
}
