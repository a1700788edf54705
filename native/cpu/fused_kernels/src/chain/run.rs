//! Links a chain's ops for an instruction set, and takes them over the tiles of a chunk.

use excubecl_host::{CACHE_LINE, dispatch, prefetch};
use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::convention::{Convention, Cursor, Edge};
use super::ops::{Joined, handler};
use super::tile::Width;
use super::{Chain, Code, Linked, Op, Place, SHORT_TILE, TILE};
use crate::registers::{is_sse2, vector_bytes};

/// Ops return to the loop over tiles this often, which bounds the stack if their calls are not made jumps.
const MAX_DEPTH: usize = 128;

/// Stands for 1 in a fraction of a chunk.
const WHOLE: u64 = 1 << 32;

/// A chain over one chunk.
pub struct Pass<'a> {
    level: Level,
    chain: &'a Chain,
    places: *const Place,
    buffer: *mut u8,
    rows: usize,
    ahead: &'a [(*const u8, usize)],
    /// The bytes of a row that long tiles cover, and all its bytes.
    tiled: usize,
    end: usize,
}

impl<'a> Pass<'a> {
    /// As it goes, it prefetches the bytes from each address `ahead`, evenly.
    #[inline(always)]
    pub fn new(
        level: Level,
        chain: &'a Chain,
        places: *const Place,
        buffer: *mut u8,
        [rows, columns]: [usize; 2],
        ahead: &'a [(*const u8, usize)],
    ) -> Self {
        let (vector, end) = (vector_bytes(level), columns * usize::from(chain.width));
        let tiled = match end & (TILE * vector - 1) {
            _ if cfg!(target_arch = "x86_64") && vector == 16 => 0,
            rest if rest <= SHORT_TILE * vector => end - rest,
            _ => end,
        };
        Pass { level, chain, places, buffer, rows, ahead, tiled, end }
    }

    /// # Safety
    /// Each place that the ops name holds the rows, and allows the overread. `buffer` has [`super::BUFFER_BYTES`].
    #[inline(always)]
    pub unsafe fn run(&self) {
        // SAFETY: the two covers divide up each row, which every place holds.
        unsafe {
            if self.tiled > 0 {
                dispatch!(self.level, simd => self.cover::<_, TILE>(simd, 0, self.tiled))
            }
            if self.tiled < self.end {
                dispatch!(self.level, simd => self.cover::<_, SHORT_TILE>(simd, self.tiled, self.end))
            }
        }
    }

    #[inline(always)]
    fn start<S: Convention, const N: usize>(&self) -> Cursor {
        let linked = &self.chain.linked[size_of::<S::u8s>() / 32][usize::from(N == TILE)];
        let op = linked.get_or_init(|| self.chain.link::<S, N>()).as_ptr();
        Cursor { op, places: self.places, row: 0, column: 0, edge: Edge::default(), buffer: self.buffer }
    }

    /// Covers the bytes from `start` to `end` of each row.
    #[inline(always)]
    unsafe fn cover<S: Convention, const N: usize>(&self, simd: S, start: usize, end: usize) {
        let (step, first) = (size_of::<[S::u8s; N]>(), self.start::<S, N>());
        let last = end.saturating_sub(step);
        let repeated = if last > 0 { (start.wrapping_sub(end) % step) as u32 } else { 0 };
        let edge = Edge { repeated, missing: step.saturating_sub(end) as u32 };
        let share = if self.ahead.is_empty() { 0 } else { WHOLE / (self.rows * self.end) as u64 };
        for row in 0..self.rows {
            let mut at = Cursor { row: row as isize, column: start, ..first };
            loop {
                if !self.ahead.is_empty() {
                    fetch(self.ahead, share * (row * self.end + at.column) as u64, share * step as u64);
                }
                // SAFETY: the tile starts within the row, and passes its end only by the overread.
                unsafe {
                    if at.column >= last {
                        break tile::<S, N>(simd, Cursor { column: last, edge, ..at });
                    }
                    tile::<S, N>(simd, at);
                }
                at.column += step;
            }
        }
    }
}

/// Prefetches a part of each stretch, given as fractions of it.
#[inline(always)]
fn fetch(stretches: &[(*const u8, usize)], done: u64, part: u64) {
    for &(start, len) in stretches {
        let scale = |fraction: u64| (fraction * len as u64 / WHOLE) as usize;
        let (start, bytes) = (start.wrapping_add(scale(done)), scale(part));
        let mut at = 0;
        while at < bytes {
            prefetch(start.wrapping_add(at));
            prefetch(start.wrapping_add(at + CACHE_LINE));
            at += 2 * CACHE_LINE;
        }
    }
}

#[inline(always)]
unsafe fn tile<S: Convention, const N: usize>(simd: S, mut at: Cursor) {
    while !at.op.is_null() {
        // SAFETY: the op is the chain's first, or the one after a pause, and was linked for this `N`.
        at.op = unsafe { simd.enter(at, [S::u8s::splat(simd, 0); N]) };
    }
}

impl Chain {
    #[cold]
    fn link<S: Convention, const N: usize>(&self) -> Box<[Linked]> {
        if const { is_sse2::<S>() && N == TILE } {
            unreachable!("SSE2 has only short tiles")
        } else if self.width == 8 {
            self.link_as::<S, u64, N>()
        } else {
            self.link_as::<S, u32, N>()
        }
    }

    fn link_as<S: Convention, W: Width<S>, const N: usize>(&self) -> Box<[Linked]> {
        link(&self.ops, handler::<S, W, N>)
    }
}

/// A load joins the op after it, and the end joins the op before it, where there is a handler for the two.
fn link(ops: &[Op], handler: fn(Op, Joined) -> Option<*const ()>) -> Box<[Linked]> {
    let mut linked = Vec::with_capacity(ops.len());
    let mut rest = ops;
    while let [op, after @ ..] = rest {
        let loading = match after {
            [next, ..] if op.code == Code::Load && op.scalars == 0 => handler(*next, Joined::Load),
            _ => None,
        };
        let ending = || handler(*op, Joined::End).filter(|_| after.first().is_some_and(|next| next.code == Code::End));
        let (code, main, count) = match (loading, ending()) {
            (Some(code), _) => (Some(code), &after[0], 2),
            (_, Some(code)) => (Some(code), op, 2),
            _ => (handler(*op, Joined::None), op, 1),
        };
        let offset = |place: u32| place * size_of::<Place>() as u32;
        let mut push = |code: Option<*const ()>| {
            let code = code.expect("every op has a handler");
            linked.push(Linked {
                code,
                operands: main.operands.map(offset),
                loaded: offset(op.operands[0]),
                call: main.call,
            });
            linked.len()
        };
        rest = &rest[count..];
        if push(code).is_multiple_of(MAX_DEPTH) && !rest.is_empty() {
            for code in [Code::Pause, Code::Resume] {
                push(handler(Op::new(code, 0), Joined::None));
            }
        }
    }
    linked.into()
}
