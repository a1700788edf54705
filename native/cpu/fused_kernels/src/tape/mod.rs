//! Small kernels whose operands stay at the same addresses, recorded once and then run many times.
//!
//! A launch spends about 100 ns finding its operands, which is more than a loop's small kernels spend on their
//! elements. A tape does that when it is recorded. A kernel of a few elements is [`unroll`]ed into [`scalar`]
//! ops, and one of a single chunk is [`replay`]ed step by step.

mod replay;
mod scalar;
mod unroll;

use excubecl_host::{Input, Memory, OutOfMemory, Output, dispatch_narrow};
use excubecl_ir::{Lane, Type};
use fearless_simd::Level;

use crate::execute::copy::{copy_run, with_piece};
use crate::plan::Plan;

/// Up to here, an op for each element is quicker than a vector that has to be put together.
const MAX_UNROLLED: usize = 4;
/// Each entry ends by calling the next. An optimised build makes that a jump; this bounds the stack in any other.
const SEGMENT_LEN: usize = 64;

/// The last three arguments hold the previous entry's result, in the one that fits its lane.
type Code = unsafe fn(*const Entry, u64, f32, f64);

struct Entry {
    code: Code,
    target: *mut u8,
    operands: [*const u8; 3],
}

const END: Entry = Entry { code: |_, _, _, _| {}, target: std::ptr::null_mut(), operands: [std::ptr::null(); 3] };

trait Owned {}
impl<T> Owned for T {}

pub struct Tape<'a> {
    level: Level,
    /// Every segment, the last included, closes with [`END`].
    entries: Vec<Entry>,
    /// Where the last entry's result is, if it also hands that on in a register.
    held: Option<(*const u8, Lane)>,
    owned: Vec<*mut (dyn Owned + 'a)>,
}

impl<'a> Tape<'a> {
    pub fn new(level: Level) -> Self {
        Tape { level, entries: vec![END], held: None, owned: Vec::new() }
    }

    /// # Safety
    /// Every address that was recorded is still valid, and no other thread uses it.
    #[inline]
    pub unsafe fn run(&mut self) {
        for segment in self.entries.chunks(SEGMENT_LEN) {
            // SAFETY: the caller's promise, and the segment closes with `END`.
            unsafe { (segment[0].code)(segment.as_ptr(), 0, 0.0, 0.0) }
        }
    }

    /// Keeps a value at one address for as long as the tape lives. Later values are dropped first.
    pub fn keep<T: 'a>(&mut self, value: T) -> *mut T {
        let address = Box::into_raw(Box::new(value));
        self.owned.push(address);
        address
    }

    /// Zeroed memory that lives as long as the tape.
    pub fn reserve(&mut self, size: usize) -> Result<*mut u8, OutOfMemory> {
        let memory = self.keep(Memory::zeroed(size)?);
        // SAFETY: it has just been kept.
        Ok(unsafe { (*memory).start() })
    }

    pub fn call<F: FnMut() + 'a>(&mut self, work: F) {
        unsafe fn call<F: FnMut()>(entry: *const Entry, _: u64, _: f32, _: f64) {
            // SAFETY: the entry's target is the kept closure, and an entry follows.
            unsafe {
                (*(*entry).target.cast::<F>())();
                next(entry, 0, 0.0, 0.0)
            }
        }
        let target = self.keep(work).cast();
        self.push(Entry { code: call::<F>, target, ..END }, None);
    }

    /// Copies a whole value. The two places are the same or do not overlap.
    pub fn copy(&mut self, ty: Type, from: *const u8, to: *mut u8) {
        let size = ty.dtype.size();
        // A wide load cannot take its bytes from several stores that are still on their way.
        if ty.len <= MAX_UNROLLED {
            (0..ty.len)
                .for_each(|at| self.copy_element(size, from.wrapping_add(at * size), to.wrapping_add(at * size)));
        } else if from != to {
            self.copy_run(ty.size(), move || (from, to));
        }
    }

    fn copy_run(&mut self, bytes: usize, ends: impl Fn() -> (*const u8, *mut u8) + 'a) {
        let level = self.level;
        // SAFETY: whoever runs the tape vouches for both runs.
        with_piece!(bytes, Piece => self.call(move || dispatch_narrow!(level, _simd => unsafe {
            let (from, to) = ends();
            copy_run::<Piece>(from, 1, to, bytes)
        })))
    }

    /// Records a plan that has one chunk. `product` holds an epilogue's whole product, and then a tile more.
    ///
    /// # Safety
    /// The operands fit the plan. A fixed input does not change while the tape lives.
    pub(crate) unsafe fn kernel(
        &mut self,
        plan: &'a Plan,
        inputs: &[Input<'a>],
        outputs: &[Output<'a>],
        product: *const u8,
    ) -> Result<(), OutOfMemory> {
        let count: usize = plan.space.shape.iter().product();
        let is_slow_alone = plan.nodes[plan.uniform_count..].iter().any(|node| scalar::is_slow(&node.op));
        if count > MAX_UNROLLED || (count > 1 && is_slow_alone) {
            // SAFETY: the caller's promise.
            return unsafe { self.replay(plan, inputs, outputs, product) };
        }
        let cells = self.reserve(plan.nodes.len() * count * size_of::<u64>())?;
        self.unroll(plan, &plan.nodes, unroll::Memory { inputs, outputs, product, cells: cells.cast() });
        Ok(())
    }

    fn push(&mut self, entry: Entry, result: Option<Lane>) {
        self.held = result.map(|lane| (entry.target.cast_const(), lane));
        self.entries.insert(self.entries.len() - 1, entry);
        if self.entries.len().is_multiple_of(SEGMENT_LEN) {
            self.entries.push(END);
            self.held = None;
        }
    }
}

impl Drop for Tape<'_> {
    fn drop(&mut self) {
        for &address in self.owned.iter().rev() {
            // SAFETY: it came from `Box::into_raw`, and only later values, which are gone, referred to it.
            drop(unsafe { Box::from_raw(address) });
        }
    }
}

#[inline(always)]
unsafe fn next(entry: *const Entry, word: u64, single: f32, double: f64) {
    // SAFETY: only `END` has nothing after it.
    unsafe { ((*entry.add(1)).code)(entry.add(1), word, single, double) }
}
