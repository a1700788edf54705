//! The vectors that the inner loops are written in, and the shape of a tile on each instruction set.

pub use excubecl_host::{CACHE_LINE, prefetch, prefetch_near};
use fearless_simd::prelude::*;
use fearless_simd::{Level, SimdFloatElement};

use excubecl_host::dispatch;
use excubecl_ir::DType;

use crate::stored::RunLoop;

/// The most lanes that a vector has: f32 on AVX-512.
pub const MAX_LANES: usize = 16;
/// The most elements that a row of a panel has.
pub const MAX_PANEL: usize = 4 * MAX_LANES;

/// A type that sums are computed in.
pub trait Real: SimdFloatElement + RunLoop + Into<f64> + Send + Sync + 'static {
    const DTYPE: DType;

    fn from_f64(value: f64) -> Self;
}

impl Real for f32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn from_f64(value: f64) -> f32 {
        value as f32
    }
}

impl Real for f64 {
    const DTYPE: DType = DType::F64;

    #[inline(always)]
    fn from_f64(value: f64) -> f64 {
        value
    }
}

/// Evaluates `$body` with `$T` as the type that a product of this lane sums in.
macro_rules! with_real {
    ($lane:expr, $T:ident => $body:expr) => {
        match $lane {
            excubecl_ir::Lane::F64 => {
                type $T = f64;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}
pub(crate) use with_real;

pub type Vector<S, T> = <T as SimdFloatElement>::Native<S>;

/// How many vectors wide a panel is. Six rows of them take 12 of 16 registers, or 24 of 32.
pub const fn panel_vectors<S: Simd>() -> usize {
    if cfg!(target_arch = "aarch64") || size_of::<S::f32s>() == 64 { 4 } else { 2 }
}

/// Sizes in elements, for one type on one instruction set. Both are powers of two.
#[derive(Clone, Copy, PartialEq)]
pub struct Widths {
    pub vector: usize,
    pub panel: usize,
}

impl Widths {
    #[inline]
    pub fn of<T: Real>(level: Level) -> Widths {
        fn of<S: Simd, T: Real>(_: S) -> Widths {
            Widths { vector: Vector::<S, T>::LEN, panel: Vector::<S, T>::LEN * panel_vectors::<S>() }
        }
        dispatch!(level, simd => of::<_, T>(simd))
    }

    /// `len`, rounded up to whole vectors.
    pub fn padded(self, len: usize) -> usize {
        (len + self.vector - 1) & !(self.vector - 1)
    }

    /// How many panels hold `len` columns.
    pub fn panels(self, len: usize) -> usize {
        (len + self.panel - 1) >> self.panel.trailing_zeros()
    }
}

/// # Safety
/// A whole vector can be read at `from`.
#[inline(always)]
pub unsafe fn load<S: Simd, V: SimdBase<S>>(simd: S, from: *const V::Element) -> V {
    // SAFETY: the read is of one vector, and needs no alignment.
    V::load_array(simd, unsafe { from.cast::<V::Array>().read_unaligned() })
}

/// # Safety
/// A whole vector can be written at `to`.
#[inline(always)]
pub unsafe fn store<S: Simd, V: SimdBase<S>>(vector: V, to: *mut V::Element) {
    // SAFETY: the write is of one vector, whose lanes are in order, and needs no alignment.
    unsafe { to.cast::<V::Array>().write_unaligned(vector.to_array()) }
}

/// Hides where a pointer came from. The optimiser would otherwise keep a register for each multiple of a stride
/// in an unrolled loop, and run out of them.
#[inline(always)]
pub fn opaque<T>(pointer: *mut T) -> *mut T {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let pointer = pointer.map_addr(|mut address| {
        // SAFETY: the assembly is empty.
        unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(nomem, nostack, preserves_flags)) };
        address
    });
    pointer
}
