//! A tensor that only ever gets rows that repeat is stored with each row once, and read through a view.
//!
//! A cache of keys or values is one, when a model repeats each head for a group of queries before it caches them.

use egg::Id;
use excubecl_ir::{DynamicAxis, Graph, Layout, Node, Op, Place, Type, While};

use super::{Rewriter, Term};

/// Shorter rows would leave the vectors of their readers mostly empty.
const MIN_ROW: usize = 16;

/// A tensor of the shape `[rows, times, row_len]` that is the same all along its middle axis.
#[derive(Clone, Copy)]
struct Repeats {
    rows: usize,
    times: usize,
    row_len: usize,
}

impl Repeats {
    /// How a target of `len` elements may repeat for this update to keep it so, and the update's view without repeats.
    fn kept_by(place: &Place, update: &Layout, len: usize) -> Option<(Repeats, Layout)> {
        let (update, written) = (update.coalesced(), place.layout.coalesced());
        let axis = update.strides.iter().rposition(|&stride| stride == 0)?;
        let (times, row_len) = (update.shape[axis], update.shape[axis + 1..].iter().product::<usize>());
        let outer = written.strides.split_last().filter(|&(&stride, _)| stride == 1)?.1;
        let dynamic = place.axes.iter().filter(|axis| axis.limit > 0).map(|axis| axis.stride);
        let steps = outer.iter().map(|stride| stride.unsigned_abs()).chain(dynamic);
        let mut steps = steps.chain([written.shape[outer.len()], written.offset, len]);
        (row_len >= MIN_ROW && steps.all(|step| step.is_multiple_of(times * row_len))).then_some(())?;
        let once = update.select((0..update.rank()).filter(|&other| other != axis));
        Some((Repeats { rows: len / (times * row_len), times, row_len }, once))
    }

    /// The whole tensor, as a view of its distinct rows.
    fn spread(self) -> Layout {
        Layout::reducing(&[self.rows, self.times, self.row_len], |axis| axis == 1).coalesced()
    }

    /// The distinct rows, as a view of the whole.
    fn distinct(self) -> Layout {
        Layout::contiguous(&[self.rows, self.times, self.row_len]).select([0, 2])
    }

    fn shrunk(self, ty: Type) -> Type {
        Type::new(ty.dtype, ty.len / self.times)
    }

    fn hold_for(self, rw: &Rewriter, class: Id) -> bool {
        rw.as_constant(class).is_some() || rw.as_view(class).is_some_and(|(layout, _)| *layout == self.spread())
    }
}

pub fn update_before_repeating(rw: &mut Rewriter, term: &Term) -> Option<Id> {
    let Op::Place(old) = &term.op else { return None };
    let (view, source) = rw.as_view(term.operands[1])?;
    let (repeats, once) = Repeats::kept_by(old, view, term.ty.len)?;
    repeats.hold_for(rw, term.operands[0]).then_some(())?;

    let mut layout = old.layout.coalesced();
    let last = layout.rank() - 1;
    layout.strides[..last].iter_mut().for_each(|stride| *stride /= repeats.times as isize);
    layout.shape[last] /= repeats.times;
    layout.offset /= repeats.times;
    let axes = old.axes.iter().map(|axis| DynamicAxis { stride: axis.stride / repeats.times, ..*axis }).collect();
    let mut operands = term.operands.clone();
    (operands[0], operands[1]) = (rw.view(&repeats.distinct(), operands[0]), rw.view(&once, source));
    let updated = rw.add(Op::Place(Box::new(Place { layout, axes })), &operands, repeats.shrunk(term.ty));
    Some(rw.view(&repeats.spread(), updated))
}

impl Rewriter {
    /// Inserts the loop with only the distinct rows of its state, if any of that repeats from start to end.
    pub(super) fn insert_while_without_repeats(&mut self, old: &While, initial: &[Id]) -> Option<Vec<Id>> {
        let repeats_of = |at| kept_repeats(&old.body, at).filter(|repeats| repeats.hold_for(self, initial[at]));
        let mut repeats: Vec<_> = (0..old.body.results.len()).map(repeats_of).collect();
        repeats.iter().flatten().next()?;
        repeats.resize(initial.len(), None);
        for graph in [&old.condition, &old.body] {
            wanted_whole(graph).for_each(|at| repeats[at] = None);
        }
        repeats.iter().flatten().next()?;

        self.note("keep-state-unrepeated");
        let [condition, mut body] = [&old.condition, &old.body].map(|graph| spreading_parameters(graph, &repeats));
        let mut initial = initial.to_vec();
        for (at, repeats) in repeats.iter().enumerate().filter_map(|(at, repeats)| Some((at, (*repeats)?))) {
            body.results[at] = body.push(Op::View(repeats.distinct()), &[body.results[at]], body.parameters[at]);
            initial[at] = self.view(&repeats.distinct(), initial[at]);
        }
        let state = self.insert_while(&While { condition, body, is_counted: old.is_counted }, &initial);
        let spread =
            |(class, repeats): (Id, Option<Repeats>)| repeats.map_or(class, |it| self.view(&it.spread(), class));
        Some(state.into_iter().zip(repeats).map(spread).collect())
    }
}

/// How this part of the state may repeat for a trip to keep it so.
fn kept_repeats(body: &Graph, at: usize) -> Option<Repeats> {
    let Node { op: Op::Place(place), operands, ty } = &body.nodes[body.results[at]] else { return None };
    let Op::View(update) = &body.nodes[operands[1]].op else { return None };
    (body.nodes[operands[0]].op == Op::Parameter(at)).then_some(())?;
    Some(Repeats::kept_by(place, update, ty.len)?.0)
}

/// The parameters that something reads, before or after an update, that would have them spread out in every trip.
fn wanted_whole(graph: &Graph) -> impl Iterator<Item = usize> {
    let parameter = |value: usize| {
        let node = &graph.nodes[value];
        let target = if let Op::Place(_) = node.op { &graph.nodes[node.operands[0]] } else { node };
        if let Op::Parameter(index) = target.op { Some(index) } else { None }
    };
    let readers = graph.nodes.iter().enumerate().flat_map(move |(value, node)| {
        let is_own_update =
            !node.operands.is_empty() && parameter(value).is_some_and(|at| graph.results.get(at) == Some(&value));
        let read_through_views = match node.op {
            Op::View(_) | Op::Gather(_) => 1,
            Op::Contract(_) => 2,
            _ => usize::from(is_own_update),
        };
        &node.operands[read_through_views..]
    });
    readers.filter_map(move |&operand| parameter(operand))
}

/// The same graph, taking only the distinct rows of the parameters that repeat.
fn spreading_parameters(old: &Graph, repeats: &[Option<Repeats>]) -> Graph {
    let shrunk = |(&ty, repeats): (&Type, &Option<Repeats>)| repeats.map_or(ty, |repeats| repeats.shrunk(ty));
    let mut graph = Graph { parameters: old.parameters.iter().zip(repeats).map(shrunk).collect(), ..Graph::default() };
    let mut renamed = Vec::with_capacity(old.nodes.len());
    for (value, Node { op, operands, ty }) in old.nodes.iter().enumerate() {
        let operands: Vec<_> = operands.iter().map(|&operand| renamed[operand]).collect();
        renamed.push(match *op {
            Op::Parameter(index) if let Some(repeats) = repeats[index] => {
                let rows = graph.push(op.clone(), &[], graph.parameters[index]);
                graph.push(Op::View(repeats.spread()), &[rows], *ty)
            }
            _ => graph.push(op.clone(), &operands, *ty),
        });
        graph.credit(old.origins.of(value));
    }
    graph.results = old.results.iter().map(|&result| renamed[result]).collect();
    graph
}
