//! Memory beside pages that fault, so that a kernel which strays by one element ends the test.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use excubecl_runtime::External;
use memmap2::MmapMut;

/// A multiple of every system's page.
const FENCE: usize = 64 << 10;

unsafe extern "C" {
    fn mprotect(address: *mut c_void, len: usize, protection: c_int) -> c_int;
}

pub struct Fenced {
    mapping: MmapMut,
    place: Range<usize>,
}

impl Fenced {
    /// A copy of the bytes that touches the fence at its end, or else at its start.
    pub fn new(bytes: &[u8], at_end: bool) -> Fenced {
        let inside = FENCE..FENCE + bytes.len().next_multiple_of(FENCE);
        let mut mapping = MmapMut::map_anon(inside.end + FENCE).unwrap();
        for fence in [0, inside.end] {
            // SAFETY: these are whole pages of the mapping, which nothing reads.
            assert_eq!(unsafe { mprotect(mapping.as_mut_ptr().add(fence).cast(), FENCE, 0) }, 0);
        }
        let start = if at_end { inside.end - bytes.len() } else { inside.start };
        let mut fenced = Fenced { mapping, place: start..start + bytes.len() };
        fenced.bytes_mut().copy_from_slice(bytes);
        fenced
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.place.clone()]
    }
}

impl External for Fenced {
    fn bytes(&self) -> &[u8] {
        &self.mapping[self.place.clone()]
    }
}
