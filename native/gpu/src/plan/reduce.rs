//! Fused kernels with reductions. A team of threads takes each row, and passes over it once for each reduction
//! that depends on an earlier one. Rows that are few and long are cut, and a second dispatch joins the parts.

use excubecl_ir::{Fused, Instruction, Layout, Level, Reduction, Register, Store};

use super::evaluate::{Evaluator, lane};
use super::frame::{Buffer, Frame, Lanes, Mode};
use super::fused::{accesses, reshape, run, vector_width, with_rank};
use super::team::{Share, Team, Teams};
use super::{Lane, Plan, Planned};
use crate::shader::{Value, Variable};

/// A product's epilogue, which takes a row's `value` at that row's `index`.
#[derive(Clone, Copy)]
pub struct Epilogue<'k> {
    pub code: &'k Fused,
    pub index: Register,
    pub value: Register,
}

struct Rows<'k> {
    /// The kept axes, then the reduced ones.
    fused: Fused,
    kept: usize,
    levels: Vec<Level>,
    /// For each register, how many passes must be over before it is known.
    passes: Vec<usize>,
    /// Whether neighbours in memory are in different rows.
    across: bool,
    epilogue: Option<Epilogue<'k>>,
}

/// A reduction under way, for each of the thread's rows.
struct Total<'a> {
    register: Register,
    reduction: Reduction,
    operand: Register,
    rows: Vec<Variable<'a>>,
}

pub fn plan(plan: &mut Plan, fused: &Fused, epilogue: Option<Epilogue>) -> Planned {
    let general = plan.is_general(fused.element_count());
    let rows = Rows::new(fused, general, epilogue);
    let width = if general { 1 } else { vector_width(fused, rows.fused.shape[rows.vector_axis()]) };
    let (len, count) = (fused.row_len(), fused.shape.iter().zip(&fused.reduced).filter(|(_, reduced)| !**reduced));
    let count: usize = count.map(|(size, _)| size).product();
    let [rows_each, elements_each] = rows.widths(width);
    let whole = Teams::new(count / rows_each, len / elements_each, rows.across);
    let may_cut = !fused.revisits_rows() && (plan.general || !general);
    let teams = if may_cut { whole.cut() } else { whole.uncut() };
    let words: usize = rows.reductions(1).map(|(_, _, _, lane)| lane.size() / 4).sum();
    // A general plan has both stages even for one part, so that a longer row needs no other shaders.
    if !may_cut || words == 0 || (teams.parts == 1 && !plan.general) {
        return plan.dispatch(teams.workgroups(), |frame, workgroup| {
            let (team, share) = teams.join(frame, workgroup);
            let mut evaluator = rows.evaluator(frame, width, &share);
            for pass in 0..=rows.passes.iter().copied().max().unwrap_or(0) {
                rows.pass(frame, &mut evaluator, pass, width, &team, &share);
            }
            rows.finish(frame, evaluator, &team, &share);
        });
    }

    // `[words, parts, rows]`
    let partials = plan.scratch(Lane::U32, words * teams.parts * count);
    plan.dispatch(teams.workgroups(), |frame, workgroup| {
        let (team, share) = teams.join(frame, workgroup);
        let totals = rows.pass(frame, &mut rows.evaluator(frame, width, &share), 0, width, &team, &share);
        frame.when(share.is_real & team.member.equals(0), || {
            let (buffer, plane) = (frame.whole(partials, Mode::Write), frame.count(teams.parts * count));
            for row in 0..rows_each {
                let first = share.part * frame.count(count) + share.row * rows_each + row;
                for (at, word) in totals.iter().flat_map(|total| total.rows[row].get().words()).enumerate() {
                    buffer.store(first + plane * at, &[word]);
                }
            }
        });
    })?;
    let joiners = Teams::new(count, teams.parts, true);
    plan.dispatch(joiners.workgroups(), |frame, workgroup| {
        let (team, share) = joiners.join(frame, workgroup);
        let (buffer, plane) = (frame.whole(partials, Mode::Read), frame.count(teams.parts * count));
        let totals = rows.totals(frame, 1, 1);
        frame.count_up(team.member, share.range.end, team.size(), |part| {
            add_partials(&totals, &buffer, part * frame.count(count) + share.row, plane);
        });
        let mut evaluator = rows.evaluator(frame, 1, &share);
        conclude(&totals, &team, &mut evaluator);
        rows.finish(frame, evaluator, &team, &share);
    })
}

fn add_partials<'a>(totals: &[Total<'a>], buffer: &Buffer<'a>, first: Value<'a>, plane: Value<'a>) {
    let mut words = (0..).map(|at| buffer.get(first + plane * at));
    for total in totals {
        let lane = total.rows[0].lane();
        total.add(0, Value::from_words(&words.by_ref().take(lane.size() / 4).collect::<Lanes>(), lane));
    }
}

fn conclude<'a>(totals: &[Total<'a>], team: &Team<'a>, evaluator: &mut Evaluator<'a, '_>) {
    let variables = totals.iter().flat_map(|total| total.rows.iter().map(|&row| (total.reduction.binary(), row)));
    team.combine(&variables.collect::<Vec<_>>());
    totals.iter().for_each(|total| evaluator.define(total.register, total.rows.iter().map(|row| row.get()).collect()));
}

impl<'a> Total<'a> {
    fn add(&self, row: usize, value: Value<'a>) {
        self.rows[row].set(self.rows[row].get().binary(self.reduction.binary(), value));
    }
}

impl<'k> Rows<'k> {
    fn new(fused: &Fused, general: bool, epilogue: Option<Epilogue<'k>>) -> Rows<'k> {
        // The axis along which the largest operand is closest together comes last among its kind.
        let largest = accesses(fused).map(|access| &access.layout).max_by_key(|layout| layout.distinct_len());
        let gap = |axis: &usize| largest.map(|layout| layout.strides[*axis].unsigned_abs().wrapping_sub(1));
        let closest = (0..fused.shape.len()).rev().filter(|&axis| fused.shape[axis] > 1).min_by_key(gap);
        let [kept, reduced] = [false, true].map(|kind| {
            let mut axes: Vec<_> = (0..fused.shape.len()).filter(|&axis| fused.reduced[axis] == kind).collect();
            axes.sort_by_key(|&axis| Some(axis) == closest);
            axes
        });
        let least_rank = if general { 2 } else { 1 };
        let mut ordered = reshape(fused, |layout| {
            let [kept, reduced] =
                [&kept, &reduced].map(|axes| with_rank(&layout.select(axes.iter().copied()), least_rank));
            Layout::from_axes(kept.axes().chain(reduced.axes()), layout.offset)
        });
        let kept = kept.len().max(least_rank);
        ordered.reduced[kept..].fill(true);
        let mut passes: Vec<usize> = Vec::new();
        for (instruction, _) in &fused.instructions {
            let latest = instruction.operands().map(|operand| passes[operand]).max().unwrap_or(0);
            passes.push(latest + usize::from(matches!(instruction, Instruction::Reduce(..))));
        }
        let across = closest.is_some_and(|axis| !fused.reduced[axis]);
        Rows { levels: ordered.levels(), fused: ordered, kept, passes, across, epilogue }
    }

    fn vector_axis(&self) -> usize {
        if self.across { self.kept - 1 } else { self.fused.shape.len() - 1 }
    }

    /// How many rows a thread has, and how many elements of each it takes at a time.
    fn widths(&self, width: usize) -> [usize; 2] {
        if self.across { [width, 1] } else { [1, width] }
    }

    fn evaluator<'a>(&self, frame: &'a Frame<'a>, width: usize, share: &Share<'a>) -> Evaluator<'a, '_> {
        let mut evaluator = Evaluator::new(frame, &self.fused, width, self.vector_axis());
        evaluator.locate(0..self.kept, share.row * self.widths(width)[0]);
        evaluator
    }

    /// Those that are known after so many passes.
    fn reductions(&self, passes: usize) -> impl Iterator<Item = (Register, Reduction, Register, Lane)> {
        self.fused.instructions.iter().enumerate().filter_map(move |(register, instruction)| match *instruction {
            (Instruction::Reduce(reduction, operand), lane) if self.passes[register] == passes => {
                Some((register, reduction, operand, lane))
            }
            _ => None,
        })
    }

    fn totals<'a>(&self, frame: &'a Frame<'a>, passes: usize, rows: usize) -> Vec<Total<'a>> {
        let start = |(register, reduction, operand, lane): (_, Reduction, _, Lane)| {
            let identity = frame.constant(reduction.identity(lane.dtype()), lane);
            Total { register, reduction, operand, rows: (0..rows).map(|_| identity.variable()).collect() }
        };
        self.reductions(passes).map(start).collect()
    }

    fn stores(&self, per_row: bool) -> impl Iterator<Item = &Store> {
        self.fused.stores.iter().filter(move |store| self.fused.stores_per_row(store) == per_row)
    }

    /// Visits the elements, for the reductions and stores that the earlier passes have made possible.
    fn pass<'a, 's>(
        &'s self,
        frame: &'a Frame<'a>,
        evaluator: &mut Evaluator<'a, 's>,
        pass: usize,
        width: usize,
        team: &Team<'a>,
        share: &Share<'a>,
    ) -> Vec<Total<'a>> {
        let [rows_each, elements_each] = self.widths(width);
        let totals = self.totals(frame, pass + 1, rows_each);
        let stores: Vec<_> = self.stores(false).filter(|store| self.passes[store.value] == pass).collect();
        let roots = || totals.iter().map(|total| total.operand).chain(stores.iter().map(|store| store.value));
        if roots().next().is_none() {
            return totals;
        }
        evaluator.evaluate(roots(), |register| self.levels[register] != Level::Element);
        let end = share.is_real.select(share.range.end, 0);
        frame.count_up(share.range.start + team.member, end, team.size(), |index| {
            let mut element = evaluator.clone();
            element.locate(self.kept..self.fused.shape.len(), index * elements_each);
            element.evaluate(roots(), |_| true);
            for total in &totals {
                let values = element.value(total.operand);
                for row in 0..rows_each {
                    let own = (row..row + elements_each).map(|at| lane(&values, at));
                    own.reduce(|a, b| a.binary(total.reduction.binary(), b))
                        .into_iter()
                        .for_each(|all| total.add(row, all));
                }
            }
            stores.iter().for_each(|store| element.store(store));
        });
        conclude(&totals, team, evaluator);
        totals
    }

    /// Does what is done once for each row.
    fn finish<'a, 's>(
        &'s self,
        frame: &'a Frame<'a>,
        mut evaluator: Evaluator<'a, 's>,
        team: &Team<'a>,
        share: &Share<'a>,
    ) {
        frame.when(share.is_real & team.member.equals(0) & share.part.equals(0), || {
            self.stores(true).for_each(|store| evaluator.store(store));
            if let Some(Epilogue { code, index, value }) = self.epilogue {
                for (index, value) in evaluator.value(index).into_iter().zip(evaluator.value(value)) {
                    run(frame, code, index, 1, Some([value].into_iter().collect()));
                }
            }
        });
    }
}
