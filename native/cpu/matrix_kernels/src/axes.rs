//! The axes of one role, seen as a single index, and tables of the offsets that it reaches.

use std::ops::Range;

use smallvec::SmallVec;

use excubecl_ir::Layout;

/// Sizes and strides, outermost first, with as few axes as possible.
#[derive(Clone, Debug, PartialEq)]
pub struct Axes {
    outer: SmallVec<[(usize, isize); 2]>,
    /// The size of the innermost axis.
    pub run: usize,
    /// The stride of the innermost axis.
    pub stride: isize,
    pub len: usize,
}

impl Axes {
    pub fn new(layout: &Layout, axes: Range<usize>) -> Axes {
        let layout = layout.select(axes).coalesced();
        let mut outer: SmallVec<_> = layout.axes().collect();
        let (run, stride) = outer.pop().unwrap_or((1, 1));
        Axes { outer, run, stride, len: layout.len() }
    }

    pub fn axes(&self) -> impl Iterator<Item = (usize, isize)> {
        self.outer.iter().copied().chain([(self.run, self.stride)])
    }

    pub fn last_two(&self) -> Option<[(usize, isize); 2]> {
        Some([*self.outer.last()?, (self.run, self.stride)])
    }

    #[inline]
    pub fn offset(&self, index: usize) -> isize {
        if index < self.run {
            return index as isize * self.stride;
        }
        let (mut offset, mut rest) = ((index % self.run) as isize * self.stride, index / self.run);
        for &(size, stride) in self.outer.iter().rev() {
            offset += (rest % size) as isize * stride;
            rest /= size;
        }
        offset
    }

    /// How many indices from this one on are a `stride` apart.
    #[inline]
    fn rest_of_run(&self, index: usize) -> usize {
        self.run - if index < self.run { index } else { index % self.run }
    }

    /// Cuts the range wherever the innermost axis starts again.
    #[inline]
    pub fn runs(&self, mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut len = self.rest_of_run(range.start);
        std::iter::from_fn(move || {
            let run = range.start..range.end.min(range.start + len);
            (range.start, len) = (run.end, self.run);
            (!run.is_empty()).then_some(run)
        })
    }

    #[inline]
    pub fn is_evenly_spaced(&self, range: &Range<usize>) -> bool {
        range.len() <= self.rest_of_run(range.start)
    }

    #[inline]
    pub fn is_contiguous(&self, range: &Range<usize>) -> bool {
        self.stride == 1 && self.is_evenly_spaced(range)
    }
}

/// The offsets of a range of indices. It remembers the range, so it serves one [`Axes`] between resets.
#[derive(Default)]
pub struct Table {
    range: Range<usize>,
    offsets: Vec<isize>,
}

/// The commonest offsets, which a small product would notice filling in.
static COUNTING: [isize; 1024] = {
    let (mut offsets, mut at) = ([0; 1024], 0);
    while at < offsets.len() {
        offsets[at] = at as isize;
        at += 1;
    }
    offsets
};

impl Table {
    pub fn reset(&mut self) {
        self.range = 0..0;
    }

    #[inline]
    pub fn of(&mut self, axes: &Axes, range: &Range<usize>) -> &[isize] {
        if axes.stride == 1 && range.end <= axes.run.min(COUNTING.len()) {
            return &COUNTING[range.clone()];
        }
        if self.range != *range {
            self.fill(axes, range);
        }
        &self.offsets
    }

    fn fill(&mut self, axes: &Axes, range: &Range<usize>) {
        self.range = range.clone();
        self.offsets.resize(range.len(), 0);
        for run in axes.runs(range.clone()) {
            let (mut next, stride) = (axes.offset(run.start), axes.stride);
            for offset in &mut self.offsets[run.start - range.start..run.end - range.start] {
                (*offset, next) = (next, next + stride);
            }
        }
    }
}

/// The offsets `0, step, 2 * step` and so on.
#[derive(Default)]
pub struct Steps {
    step: usize,
    offsets: Vec<isize>,
}

impl Steps {
    #[inline]
    pub fn of(&mut self, step: usize, count: usize) -> &[isize] {
        if self.step != step || self.offsets.len() < count {
            self.step = step;
            self.offsets.clear();
            self.offsets.extend((0..count).map(|at| (at * step) as isize));
        }
        &self.offsets[..count]
    }
}

/// `len` indices, cut into `count` parts that are whole multiples of `unit` and as even as that allows.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    pub len: usize,
    pub unit: usize,
    pub count: usize,
}

impl Parts {
    /// As few parts as keep each within `limit`, which is a multiple of `unit`.
    #[inline]
    pub fn within(len: usize, unit: usize, limit: usize) -> Parts {
        Parts { len, unit, count: if len <= limit { 1 } else { len.div_ceil(limit) } }
    }

    #[inline]
    pub fn get(&self, part: usize) -> Range<usize> {
        if self.count == 1 {
            return 0..self.len;
        }
        let units = self.len.div_ceil(self.unit);
        let start = |part: usize| (part * (units / self.count) + part.min(units % self.count)) * self.unit;
        start(part)..start(part + 1).min(self.len)
    }

    /// Every part, moved on by `start`.
    #[inline]
    pub fn from(self, start: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |part| self.get(part)).map(move |part| start + part.start..start + part.end)
    }

    /// Whether one more part would leave them `least` long on average. `least` is at least `unit`.
    pub fn can_split(&self, least: usize) -> bool {
        self.len >= least * (self.count + 1)
    }
}
