//! Cumulative sums and their kin. A team carries a running total along each line. Lines that are few and long are
//! cut: the parts' totals are scanned first, and each part starts from those before it.

use excubecl_ir::{Axis, Lane, Reduction};

use super::frame::{Frame, Mode};
use super::team::Teams;
use super::{Plan, Planned, SMALL};
use crate::shader::Value;

/// How many neighbours a thread scans by itself between two exchanges with its team.
const RUN: usize = 4;

#[derive(Clone, Copy)]
pub struct Scan {
    pub reduction: Reduction,
    pub axis: Axis,
    pub reverse: bool,
    pub input: usize,
    pub output: usize,
}

/// The operands are `[outer, parts, inner]`.
#[derive(Clone, Copy)]
enum Stage {
    Whole,
    WriteTotals(usize),
    FromTotals(usize),
}

pub fn plan(plan: &mut Plan, scan: Scan) -> Planned {
    let Axis { outer, len, inner } = scan.axis;
    let whole = Teams::new(outer * inner, len.div_ceil(RUN), inner > 1);
    let teams = if outer * len * inner < SMALL { whole } else { whole.cut() };
    let run = |plan: &mut Plan, stage| {
        plan.dispatch(teams.workgroups(), |frame, workgroup| scan.run(frame, teams, workgroup, stage))
    };
    if teams.parts == 1 {
        return run(plan, Stage::Whole);
    }
    let lane = plan.lane(scan.input);
    let [input, output] = [(); 2].map(|()| plan.scratch(lane, outer * teams.parts * inner));
    run(plan, Stage::WriteTotals(input))?;
    self::plan(plan, Scan { axis: Axis { len: teams.parts, ..scan.axis }, reverse: false, input, output, ..scan })?;
    run(plan, Stage::FromTotals(output))
}

impl Scan {
    fn run<'a>(self, frame: &'a Frame<'a>, teams: Teams, workgroup: Value<'a>, stage: Stage) {
        let (op, lane) = (self.reduction.binary(), frame.operand(self.input).dtype.lane());
        let identity = match (self.reduction, lane) {
            // It leaves even a leading -0 as it is.
            (Reduction::Sum, Lane::F32) => frame.float(-0.0),
            _ => frame.constant(self.reduction.identity(lane.dtype()), lane),
        };
        let (team, share) = teams.join(frame, workgroup);
        let (len, inner) = (frame.count(self.axis.len), frame.count(self.axis.inner));
        let (outer, beside) = share.row.div_rem(inner);
        let reverse = frame.word(self.reverse.into()).equals(1);
        let place = |index: Value<'a>| (outer * len + reverse.select(len - 1 - index, index)) * inner + beside;
        let place_of_total = |part: Value<'a>| (outer * frame.count(teams.parts) + part) * inner + beside;

        let carried = identity.variable();
        if let Stage::FromTotals(totals) = stage {
            let totals = frame.whole(totals, Mode::Read);
            frame.when(!share.part.equals(0), || carried.set(totals.get(place_of_total(share.part - 1))));
        }
        let input = frame.whole(self.input, Mode::Read);
        frame.count_up(share.range.start, share.range.end, team.size(), |first| {
            let indices: [_; RUN] = std::array::from_fn(|at| (first + team.member) * RUN + at);
            let mut running =
                indices.map(|index| index.less(len).select(input.get(place(index.min(len - 1))), identity));
            (1..RUN).for_each(|at| running[at] = running[at - 1].binary(op, running[at]));
            let (earlier, all) = team.scan(op, running[RUN - 1], identity);
            if !matches!(stage, Stage::WriteTotals(_)) {
                let (output, before) = (frame.whole(self.output, Mode::Write), carried.get().binary(op, earlier));
                for (index, value) in indices.into_iter().zip(running) {
                    frame.when(share.is_real & index.less(len), || {
                        output.store(place(index), &[before.binary(op, value)])
                    });
                }
            }
            carried.set(carried.get().binary(op, all));
        });
        if let Stage::WriteTotals(totals) = stage {
            frame.when(share.is_real & team.member.equals(0), || {
                frame.whole(totals, Mode::Write).store(place_of_total(share.part), &[carried.get()]);
            });
        }
    }
}
