//! Picks one form for each class.
//!
//! It starts from the most rewritten forms, and goes back to an earlier one where that makes the whole
//! graph cheaper, as when a fused pattern's parts are needed anyway. Costs follow reference counts, so a
//! shared node counts once. A form may read only older classes, so there is no cycle.

use egg::Id;
use excubecl_ir::{Binary, Graph, Node, Op, Type, Unary};
use rustc_hash::FxHashSet;

use super::contraction::is_degenerate;
use super::widening::reads_widened_once;
use super::{Rewriter, Term};

/// How many multiply-adds of a matrix product take the time of one elementwise op on one element.
const PRODUCTS_PER_ELEMENT: f64 = 8.0;

/// Classes are numbered by age.
struct Selection<'a> {
    rewriter: &'a Rewriter,
    forms: Vec<Option<&'a Term>>,
    readers: Vec<usize>,
    results: FxHashSet<usize>,
}

impl Rewriter {
    pub(super) fn extract(&self, parameters: Vec<Type>, results: &[Id]) -> Graph {
        let count = self.egraph.nodes().len();
        let mut selection = Selection {
            rewriter: self,
            forms: vec![None; count],
            readers: vec![0; count],
            results: results.iter().map(|&result| self.age(result)).collect(),
        };
        self.egraph.classes().for_each(|class| selection.forms[class.data.age] = Some(&class.data.best));
        selection.count(results, true);
        selection.count(&self.effects, true);
        (0..count).rev().for_each(|age| selection.reconsider(age));

        let mut graph = Graph { parameters, ..Graph::default() };
        let mut values = vec![0; count];
        for age in (0..count).filter(|&age| selection.readers[age] > 0) {
            let Term { op, operands, ty, .. } = selection.form(age);
            values[age] = graph.nodes.len();
            let operands = operands.iter().map(|&operand| values[self.age(operand)]).collect();
            graph.nodes.push(Node { op: op.clone(), operands, ty: *ty });
            graph.credit(self.origins.of(age));
        }
        graph.results = results.iter().map(|&result| values[self.age(result)]).collect();
        graph
    }

    pub(super) fn age(&self, class: Id) -> usize {
        self.egraph[class].data.age
    }
}

impl<'a> Selection<'a> {
    fn form(&self, age: usize) -> &'a Term {
        self.forms[age].expect("every class has a form")
    }

    /// A gather needs its table in memory, where a view or an elementwise op would not otherwise be, unless it is a
    /// result. A product needs a widened matrix there too.
    fn cost(&self, term: &Term) -> f64 {
        if let Op::Contract(contraction) = &term.op
            && reads_widened_once(self.rewriter, contraction, &term.operands)
        {
            return 8.0 * contraction.out.len() as f64;
        }
        let Op::Gather(_) = term.op else { return cost(term) };
        let table = self.rewriter.term(term.operands[0]);
        let is_result = self.results.contains(&self.rewriter.age(term.operands[0]));
        let is_stored_for_it = matches!(table.op, Op::View(_)) || (table.op.is_elementwise() && !is_result);
        cost(term) + if is_stored_for_it { table.ty.len as f64 } else { 0.0 }
    }

    /// Adds or removes a reader of each class, and gives the cost of all that this brings in or frees.
    fn count(&mut self, classes: &[Id], add: bool) -> f64 {
        let mut pending = classes.to_vec();
        let mut total = 0.0;
        while let Some(class) = pending.pop() {
            let age = self.rewriter.age(class);
            self.readers[age] = if add { self.readers[age] + 1 } else { self.readers[age] - 1 };
            if self.readers[age] == usize::from(add) {
                total += self.cost(self.form(age));
                pending.extend(&self.form(age).operands);
            }
        }
        total
    }

    /// Makes the switch, and gives what it adds to the cost.
    fn switch(&mut self, age: usize, form: &'a Term) -> f64 {
        let old = self.form(age);
        self.forms[age] = Some(form);
        let added = self.cost(form) + self.count(&form.operands, true);
        added - (self.cost(old) + self.count(&old.operands, false))
    }

    fn reconsider(&mut self, age: usize) {
        let rewriter = self.rewriter;
        if self.readers[age] == 0 || rewriter.egraph[age.into()].nodes.len() == 1 {
            return;
        }
        for form in &rewriter.egraph[age.into()].nodes {
            let old = self.form(age);
            let is_acyclic = form.operands.iter().all(|&operand| rewriter.age(operand) < age);
            if is_acyclic && form != old && self.switch(age, form) >= 0.0 {
                self.switch(age, old);
            }
        }
    }
}

/// Rough time, in elementwise ops on one element.
fn cost(term: &Term) -> f64 {
    let len = term.ty.len as f64;
    match &term.op {
        Op::Parameter(_) | Op::Constant(_) | Op::Literal(_) | Op::Result(_) | Op::View(_) => 0.0,
        Op::Unary(Unary::Negate) => len / 4.0,
        Op::Select => len / 2.0,
        Op::Binary(Binary::Pow) => 16.0 * len,
        Op::Binary(Binary::Divide | Binary::Remainder) => 8.0 * len,
        Op::Reduce(_, layout) => layout.len() as f64,
        Op::Contract(contraction) if is_degenerate(contraction) => 8.0 * contraction.out.len() as f64,
        Op::Contract(contraction) => contraction.out.len() as f64 / PRODUCTS_PER_ELEMENT,
        Op::Attention(attention) => {
            let [_, keys, depth, width] = attention.sizes().map(|size| size as f64);
            len / width * keys * ((depth + width) / PRODUCTS_PER_ELEMENT + 3.0)
        }
        _ => len,
    }
}
