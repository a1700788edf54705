//! Typed operands, scratch memory, and the division of work among threads.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use excubecl_host::{Context, Input, OutOfMemory, Output, Scratch};
use parking_lot::Mutex;

pub type Done = Result<(), OutOfMemory>;

/// The least work, in nanoseconds, worth a task of its own: several times what handing it over costs.
pub const TASK_COST: usize = 8_000;

/// Loops that store to addresses that they have loaded take this many at a time, loads first. Where speculative
/// store bypass is off, as in many sandboxes, each load would otherwise wait for the address before it.
pub const GROUP: usize = 4;

/// Ends the body of a loop over vector-sized chunks, which the compiler would otherwise vectorise again,
/// across the chunks, with shuffles. It is no instruction.
#[inline(always)]
pub fn keep_loop_as_written() {
    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
}

pub fn elements<'a, T: Pod>(input: &Input<'a>) -> &'a [T] {
    bytemuck::cast_slice(input.bytes())
}

/// An output whose elements are divided among tasks.
#[derive(Clone, Copy)]
pub struct Shared<'a, T> {
    output: Output<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Shared<'a, T> {
    pub fn new(output: &Output<'a>) -> Self {
        Shared { output: *output, element: PhantomData }
    }

    /// # Safety
    /// Nothing else may use these elements while the slice lives.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start + len <= self.output.size() / size_of::<T>());
        // SAFETY: the range is inside the output, which is aligned to its element, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.output.as_ptr().cast::<T>().add(start), len) }
    }

    /// # Safety
    /// As for [`Shared::part`].
    pub unsafe fn whole(&self) -> &'a mut [T] {
        // SAFETY: the part is the whole output, which only this thread uses.
        unsafe { self.part(0, self.output.size() / size_of::<T>()) }
    }
}

pub fn with_capacity<T>(len: usize) -> Result<Vec<T>, OutOfMemory> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| OutOfMemory(len.saturating_mul(size_of::<T>())))?;
    Ok(items)
}

/// Working memory.
pub struct Room<T> {
    scratch: Scratch,
    element: PhantomData<T>,
}

impl<T: Pod> Room<T> {
    /// Its contents are arbitrary.
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        Ok(Room { scratch: Scratch::new(len.saturating_mul(size_of::<T>()))?, element: PhantomData })
    }

    pub fn zeros(len: usize) -> Result<Self, OutOfMemory> {
        let mut room = Room::new(len)?;
        room.scratch.fill(0);
        Ok(room)
    }
}

impl<T: Pod> Deref for Room<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: scratch memory is initialised and aligned for any number, and any bytes are a `T`.
        unsafe { std::slice::from_raw_parts(self.scratch.start().cast(), self.scratch.len() / size_of::<T>()) }
    }
}

impl<T: Pod> DerefMut for Room<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and it is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.scratch.start().cast(), self.scratch.len() / size_of::<T>()) }
    }
}

/// Calls `task` with disjoint ranges that cover `0..count`, where the whole takes about `cost` nanoseconds.
///
/// The ranges depend on the thread count, so an item's result must not depend on its range.
pub fn for_ranges(context: &Context, count: usize, cost: usize, task: &(dyn Fn(Range<usize>) -> Done + Sync)) -> Done {
    // Several tasks per thread even out a thread that starts late.
    let tasks = (cost / TASK_COST).min(count).min(context.threads * 4);
    if context.threads == 1 || tasks <= 1 {
        return task(0..count);
    }
    context.share(tasks, &|mut indices| {
        (&mut indices).try_for_each(|index| task(count * index / tasks..count * (index + 1) / tasks))
    })
}

/// Calls `task` with each of the two parts, on two threads if there are two.
pub fn for_both<T: Send>(context: &Context, parts: [T; 2], task: &(dyn Fn(T) -> Done + Sync)) -> Done {
    let parts = parts.map(|part| Mutex::new(Some(part)));
    for_ranges(context, 2, usize::MAX, &|range| {
        parts[range].iter().filter_map(|part| part.lock().take()).try_for_each(task)
    })
}
