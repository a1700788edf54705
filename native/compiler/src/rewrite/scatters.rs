//! Scatters whole runs where the indices only count along them, as when a signal's frames are added back together.

use egg::Id;
use excubecl_ir::{DType, DynamicAxis, Layout, Op, Routine, Scatter, Type};

use super::Rewriter;
use super::affine::{scaled, trace_indices};
use crate::compose::sum;

/// A shorter run takes as long to set up as its elements take to locate.
const MIN_RUN: usize = 8;

impl Rewriter {
    /// The same scatter with one index for each run. Each element still gets its updates in the same order.
    pub(super) fn scatter_in_runs(&mut self, op: &Op, operands: &[Id]) -> Option<Id> {
        let Op::Routine(routine) = op else { return None };
        let (Routine::Scatter(scatter), &[target, indices, updates]) = (&**routine, operands) else { return None };
        let positions = self.positions(scatter, indices)?.coalesced();
        let run = positions.axes().last().filter(|&(len, step)| len >= MIN_RUN && step > 0)?;
        let slice = Layout::from_axes([run].into_iter().chain(scatter.slice.axes()), scatter.slice.offset);
        let starts = positions.select(0..positions.rank() - 1);
        let reach = starts.extent()?.end;
        (slice.is_injective() && i32::try_from(reach).is_ok()).then_some(())?;

        self.note("scatter-in-runs");
        let iota = self.add(Op::Iota, &[], Type::new(DType::S32, reach));
        let axes = vec![DynamicAxis { stride: 1, limit: reach - 1 }];
        let routine = Routine::Scatter(Scatter { count: starts.len(), axes, slice, add: scatter.add });
        let operands = [target, self.view(&starts, iota), updates];
        Some(self.add_tuple(Op::Routine(Box::new(routine)), &operands, &[self.ty(target)])[0])
    }

    /// Where each slice goes, if that is an affine map and every index is in range.
    fn positions(&self, scatter: &Scatter, indices: Id) -> Option<Layout> {
        let (count, width) = (scatter.count, scatter.axes.len());
        let column = |at: usize| Layout::from_axes([(count, width as isize)], at);
        // Each column's source, and how it is read. Several columns are mostly stacked from sources of their own.
        let source = |at: usize| match (&self.term(indices).op, &self.term(indices).operands) {
            (Op::Assemble(places), parts) => {
                let part = places.iter().position(|place| place.coalesced() == column(at))?;
                Some((parts[part], Layout::contiguous(&[count])))
            }
            _ => Some((indices, column(at))),
        };
        let (sources, mut columns): (Vec<_>, Vec<_>) = (0..width).map(source).collect::<Option<_>>()?;
        for (at, axis) in scatter.axes.iter().enumerate() {
            columns = trace_indices(self, sources[at], &columns, at, axis.limit)?;
        }
        let steps = columns.iter().zip(&scatter.axes).map(|(values, axis)| scaled(values, *axis));
        steps.reduce(|total, step| sum(&total, &step))
    }
}
