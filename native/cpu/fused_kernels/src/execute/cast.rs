//! Changes the size of a run of elements.

use excubecl_host::{dispatch_narrow, narrow, widen};
use excubecl_ir::DType;
use fearless_simd::Level;

use crate::plan::node::Cast;
use crate::scalar::{convert, with_lane};

impl Cast {
    /// # Safety
    /// Both runs hold `len` aligned elements, and they do not overlap.
    pub unsafe fn run(self, level: Level, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each arm reads and writes `len` elements, of the two types that the cast names.
        unsafe {
            match self {
                Cast::Widen(dtype) => widen(level, dtype, from, 1, to, len),
                Cast::Narrow(dtype) => narrow(level, dtype, from, to, 1, len),
                Cast::Lanes(source, target) => {
                    dispatch_narrow!(level, _simd => with_lane!(source, A => with_lane!(target, B => {
                        // As captured references, these would be read again after every store.
                        let (from, to, len) = (from.cast::<A>(), to.cast::<B>(), len);
                        if const { size_of::<A>() != size_of::<B>() } {
                            for at in 0..len {
                                *to.add(at) = *from.add(at) as B;
                            }
                        }
                    })))
                }
            }
        }
    }

    #[inline]
    pub fn of_scalar(self, level: Level, word: u64) -> u64 {
        match self {
            Cast::Widen(DType::U8) | Cast::Narrow(DType::U8) => word & 0xff,
            Cast::Lanes(from, to) => convert(from, to, word),
            _ => {
                let mut result = 0;
                // SAFETY: a word holds an element of any size, in its first bytes.
                unsafe { self.run(level, (&raw const word).cast(), (&raw mut result).cast(), 1) };
                result
            }
        }
    }
}
