//! One thread's share of attention.

use std::ops::Range;

use fearless_simd::Level;
use smallvec::SmallVec;

use excubecl_host::{Input, OutOfMemory, narrow};
use excubecl_ir::DType;

use super::few::{self, Stripes};
use super::masks::{Masks, Span};
use super::softmax::{self, Partial};
use super::{AttentionPlan, BLOCK_QUERIES, GROUP_QUERIES, Rows};
use crate::ahead::Ahead;
use crate::axes::{Parts, Steps};
use crate::operand::{Reader, Region};
use crate::terms::Terms;
use crate::tile::{self, Lines, MAX_TERMS, Panels, Sums, TILE_ROWS};
use crate::vector::{MAX_LANES, MAX_PANEL, Widths};
use crate::workspace::{Buffer, Workspace};

type ForEachGroup<T> = SmallVec<[T; BLOCK_QUERIES / GROUP_QUERIES]>;

impl Rows {
    /// Each group, with the index of its first query among these.
    fn groups(&self) -> impl Iterator<Item = (usize, Rows)> {
        let Range { start, end } = self.queries;
        let group = move |first: usize| Rows { batch: self.batch, queries: first..end.min(first + GROUP_QUERIES) };
        (0..(end - start).div_ceil(GROUP_QUERIES))
            .map(|at| at * GROUP_QUERIES)
            .map(move |first| (first, group(start + first)))
    }
}

pub struct Worker<'a> {
    plan: &'a AttentionPlan,
    level: Level,
    inputs: &'a [Input<'a>],
    masks: Masks<'a>,
    query: Reader<'a, f32>,
    key: Reader<'a, f32>,
    value: Reader<'a, f32>,
    /// A matrix of keys, and the greatest magnitude in it.
    largest_key: Option<(usize, f32)>,
    buffers: &'a mut [Buffer; 3],
    steps: &'a mut [Steps; 2],
}

impl<'a> Worker<'a> {
    pub fn new(
        plan: &'a AttentionPlan,
        level: Level,
        inputs: &'a [Input<'a>],
        masks: Masks<'a>,
        space: &'a mut Workspace,
    ) -> Self {
        let Workspace { readers: [query, key, value, ..], buffers, steps } = space;
        // SAFETY: the kernel was verified, and a worker asks only for regions of its operands.
        let reader = |operand, input: usize, space| unsafe { Reader::new(level, operand, &inputs[input], space) };
        let (query, key, value) =
            (reader(&plan.query, 0, query), reader(&plan.key, 1, key), reader(&plan.value, 2, value));
        Worker { plan, level, inputs, masks, query, key, value, largest_key: None, buffers, steps }
    }

    /// # Safety
    /// The queries exist and fit a block, and `result` has room for their rows.
    pub unsafe fn attend(&mut self, rows: &Rows, result: *mut u8) -> Result<(), OutOfMemory> {
        let (width, count, [_, sums, running]) = (self.plan.value.lines.len, rows.queries.len(), &mut *self.buffers);
        let stride = Widths::of::<f32>(self.level).padded(width);
        let is_direct = stride == width && self.plan.result == DType::F32;
        let sums = if is_direct { result.cast() } else { sums.reserve(count * stride)? };
        let partial = Partial { running: running.reserve(count)?, sums, stride, width };
        let (mut spans, mut keys) = (ForEachGroup::new(), ForEachGroup::new());
        for (_, group) in rows.groups() {
            let span = self.masks.span(&group);
            keys.push(Some(span.keys.clone()));
            spans.push(span);
        }
        // SAFETY: the partial result has room for the rows.
        unsafe {
            self.visit(rows, &keys, partial)?;
            self.finish(rows, &spans, partial, result)
        }
    }

    /// Starts each group that is given keys afresh, and takes it through them.
    ///
    /// # Safety
    /// The queries and keys exist, and `partial` has room for the queries.
    pub unsafe fn visit(
        &mut self,
        rows: &Rows,
        keys: &[Option<Range<usize>>],
        partial: Partial,
    ) -> Result<(), OutOfMemory> {
        for ((first, group), keys) in rows.groups().zip(keys) {
            if let Some(keys) = keys {
                // SAFETY: the group is among the queries.
                unsafe { partial.skip(first).start(group.queries.len(), keys.is_empty()) };
            }
        }
        // SAFETY: each group's keys exist, and `partial` has a row for each query.
        unsafe {
            match keys {
                [Some(keys)] if self.plan.is_few => self.visit_in_place(rows, keys, partial),
                _ => self.visit_panels(rows, keys, partial),
            }
        }
    }

    /// Room for a group's scores, and after it room for its masks and, later, its weights as bf16.
    fn reserve(&mut self) -> Result<(*mut f32, *mut u32), OutOfMemory> {
        const SCORES: usize = GROUP_QUERIES * MAX_TERMS;
        let scores = self.buffers[0].reserve::<f32>(SCORES + self.masks.room().max(SCORES / 2))?;
        Ok((scores, scores.wrapping_add(SCORES).cast()))
    }

    /// # Safety
    /// As for [`Worker::visit`], with few queries.
    unsafe fn visit_in_place(&mut self, rows: &Rows, keys: &Range<usize>, partial: Partial) -> Result<(), OutOfMemory> {
        let ((start, room), &mut Worker { plan, level, inputs, .. }) = (self.reserve()?, &mut *self);
        let (batch, count, widths) = (rows.batch, rows.queries.len(), Widths::of::<f32>(level));
        let queries = self.query.lines(&Region { batch, lines: 0..count, depth: 0..plan.key.depth.len }, true)?;
        for block in blocks(keys) {
            let scores = Sums { start, stride: widths.padded(block.len()), columns: block.len(), add: false };
            let (sums, stripes) =
                (partial.sums(block.start > keys.start), Stripes::of(plan, inputs, batch, block.start));
            let [next_keys, _] = match (block.end < keys.end, batch + 1 < plan.query.batch.len) {
                (true, _) => Stripes::of(plan, inputs, batch, block.end),
                (_, true) => Stripes::of(plan, inputs, batch + 1, keys.start),
                _ => Stripes::of(plan, inputs, 0, keys.end),
            };
            // SAFETY: the operands have these keys, and the scores and sums have room for the queries.
            unsafe {
                few::score(level, queries, stripes, scores);
                let scale = self.masks.apply(rows, &block, scores, plan.scale, room);
                softmax::weigh(level, scores, scale, partial.running(count), sums);
                few::mix(level, scores, count, [stripes[1], next_keys], sums);
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Worker::visit`].
    unsafe fn visit_panels(
        &mut self,
        rows: &Rows,
        keys: &[Option<Range<usize>>],
        partial: Partial,
    ) -> Result<(), OutOfMemory> {
        let ((start, room), &mut Worker { plan, level, inputs, .. }) = (self.reserve()?, &mut *self);
        let (batch, depth, width, widths) =
            (rows.batch, plan.key.depth.len, plan.value.lines.len, Widths::of::<f32>(level));
        let [key_terms, value_terms] = plan.terms(level);
        // The micro-kernel starts at a panel, and takes whole pairs.
        let aligned = |keys: &Option<Range<usize>>| {
            let keys = keys.as_ref().filter(|keys| !keys.is_empty())?;
            let end = if value_terms.are_pairs() { keys.end.next_multiple_of(2) } else { keys.end };
            Some(keys.start / MAX_PANEL * MAX_PANEL..end.min(plan.key.lines.len))
        };
        let all = keys.iter().filter_map(aligned).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let Some(all) = all else { return Ok(()) };

        let region = Region { batch, lines: rows.queries.clone(), depth: 0..depth };
        let queries = if key_terms.are_pairs() {
            self.query.paired_lines(key_terms, &region)
        } else {
            self.query.lines(&region, false)
        }?;
        let panels = |reader: &mut Reader<f32>, terms: Terms, region| match terms.are_pairs() {
            true => reader.paired_panels(terms, &region),
            false => reader.panels(&region, rows.queries.len() <= TILE_ROWS),
        };
        for block in blocks(&all) {
            let key_panels = panels(&mut self.key, key_terms, Region { batch, lines: block.clone(), depth: 0..depth })?;
            let values = panels(&mut self.value, value_terms, Region { batch, lines: 0..width, depth: block.clone() })?;
            // The groups share out the fetching of the next keys and values, which may be the next matrix's first.
            let (next_batch, next) = if block.end < all.end { (batch, block.end) } else { (batch + 1, all.start) };
            let next = Parts { len: block.len().min(all.end - next), unit: 1, count: keys.len() }.from(next);
            for (((first, group), own), next) in rows.groups().zip(keys.iter().map(aligned)).zip(next) {
                if keys.len() > 1 {
                    plan.key.prefetch(
                        inputs[1].bytes(),
                        &Region { batch: next_batch, lines: next.clone(), depth: 0..depth },
                    );
                    plan.value.prefetch(inputs[2].bytes(), &Region { batch: next_batch, lines: 0..width, depth: next });
                }
                let Some(own) = own.filter(|own| !overlap(own, &block).is_empty()) else { continue };
                let (seen, count, partial) = (overlap(&own, &block), group.queries.len(), partial.skip(first));
                let (skipped, sums) = (seen.start - block.start, partial.sums(seen.start > own.start));
                let scores = Sums { start, stride: widths.padded(seen.len()), columns: seen.len(), add: false };
                let [lines, columns] = &mut *self.steps;
                let weights = Lines {
                    start: if value_terms.are_pairs() { room.cast() } else { start },
                    lines: lines.of(value_terms.elements(scores.stride), count),
                    depth: columns.of(1, value_terms.elements(seen.len())),
                };
                // SAFETY: the readers give these blocks, and the scores, the room and the sums are enough for the group.
                unsafe {
                    let queries = queries.select(first..first + count);
                    score(level, key_terms, queries, key_panels.skip(0, skipped / widths.panel), scores);
                    let scale = self.masks.apply(&group, &seen, scores, plan.scale, room);
                    softmax::weigh(level, scores, scale, partial.running(count), sums);
                    if value_terms.are_pairs() {
                        narrow(level, DType::BF16, start.cast(), room.cast(), 1, count * scores.stride);
                    }
                    let values = values.skip(value_terms.elements(skipped), 0);
                    tile::multiply_terms(level, value_terms, weights, values, Ahead::NOTHING, sums);
                }
            }
        }
        Ok(())
    }

    /// Writes the result.
    ///
    /// # Safety
    /// Each group has visited its span into `partial`, and `result` has room for the rows.
    pub unsafe fn finish(
        &mut self,
        rows: &Rows,
        spans: &[Span],
        partial: Partial,
        result: *mut u8,
    ) -> Result<(), OutOfMemory> {
        let (plan, count) = (self.plan, rows.queries.len());
        // SAFETY: `partial` holds every query's sums, and `result` has a row for each.
        unsafe {
            if spans.iter().any(Span::is_guess) {
                self.mend_guesses(rows, spans, partial)?;
            }
            softmax::normalize(self.level, partial.running(count), partial.sums(false));
            for row in (0..count).filter(|_| partial.sums != result.cast()) {
                let to = result.add(row * partial.width * plan.result.size());
                narrow(self.level, plan.result, partial.skip(row).sums.cast(), to, 1, partial.width);
            }
        }
        Ok(())
    }

    /// Takes each group whose skipped keys may count after all through every key.
    ///
    /// # Safety
    /// Each group has visited its span into `partial`.
    unsafe fn mend_guesses(&mut self, rows: &Rows, spans: &[Span], partial: Partial) -> Result<(), OutOfMemory> {
        // Only a product at the edge of overflow could cancel the lowest fill, so that needs no look at the keys.
        let assumed = if self.plan.result == DType::F16 { half::f16::MAX.to_f32() } else { f32::MAX } / 2.0;
        let (mut again, mut flat) = (ForEachGroup::new(), ForEachGroup::new());
        for ((first, group), span) in rows.groups().zip(spans) {
            // SAFETY: the group is among the queries.
            let least = softmax::least_greatest(unsafe { partial.skip(first).running(group.queries.len()) });
            let mut is_done = !span.is_guess() || span.is_enough(least, assumed);
            if !is_done {
                let ceiling = self.ceiling(&group)?;
                is_done = span.is_enough(least, ceiling);
                // Such rows all come to the mean of the values, as a padded prompt's first rows do.
                if !is_done && span.keys.is_empty() && self.masks.flatten(ceiling) {
                    is_done = !flat.is_empty();
                    flat.push(first..first + group.queries.len());
                }
            }
            again.push((!is_done).then_some(0..self.plan.key.lines.len));
        }
        if again.iter().any(Option::is_some) {
            // SAFETY: `partial` has a row for each query, and the flat rows are among them.
            unsafe {
                self.visit(rows, &again, partial)?;
                flat.iter().skip(1).cloned().flatten().for_each(|row| partial.copy_row(flat[0].start, row));
            }
        }
        Ok(())
    }

    /// No product of the group with a key has a greater magnitude, once scaled. It is NaN if an operand has one.
    fn ceiling(&mut self, group: &Rows) -> Result<f32, OutOfMemory> {
        let (batch, keys, depth) = (group.batch, self.plan.key.lines.len, self.plan.key.depth.len);
        let key = match self.largest_key {
            Some((known, largest)) if known == batch => largest,
            _ => largest(&mut self.key, batch, 0..keys, depth)?,
        };
        self.largest_key = Some((batch, key));
        let query = largest(&mut self.query, batch, group.queries.clone(), depth)?;
        /// Allows for the rounding of the sums, and of factors to bf16.
        const SLACK: f32 = 1.02;
        Ok(query * key * depth as f32 * self.plan.scale.abs() * SLACK)
    }
}

/// Blocks end at fixed keys, so that a group's sums do not depend on which others share its task.
fn blocks(keys: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let blocks = (keys.start / MAX_TERMS..keys.end.div_ceil(MAX_TERMS)).filter(|_| !keys.is_empty());
    blocks.map(|block| overlap(keys, &(block * MAX_TERMS..(block + 1) * MAX_TERMS)))
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The greatest magnitude in some lines of an operand, or NaN if they have one.
fn largest(reader: &mut Reader<f32>, batch: usize, lines: Range<usize>, depth: usize) -> Result<f32, OutOfMemory> {
    let mut bits = 0;
    for lines in Parts::within(lines.len(), 1, MAX_TERMS).from(lines.start) {
        let block = reader.lines(&Region { batch, lines, depth: 0..depth }, true)?;
        for line in block.lines {
            // SAFETY: the reader gives contiguous lines of this length.
            let line = unsafe { std::slice::from_raw_parts(block.start.wrapping_offset(line + block.depth[0]), depth) };
            bits = line.iter().fold(bits, |bits: i32, element| bits.max(element.abs().to_bits() as i32));
        }
    }
    Ok(f32::from_bits(bits as u32))
}

/// # Safety
/// As for the micro-kernel.
unsafe fn score(level: Level, terms: Terms, queries: Lines<f32>, keys: Panels<f32>, mut scores: Sums<f32>) {
    for part in Parts::within(queries.depth.len(), MAX_LANES, MAX_TERMS).from(0) {
        let queries = Lines { depth: &queries.depth[part.clone()], ..queries };
        // SAFETY: the part lies inside the depth of both operands.
        unsafe { tile::multiply_terms(level, terms, queries, keys.skip(part.start, 0), Ahead::NOTHING, scores) };
        scores.add = true;
    }
}
