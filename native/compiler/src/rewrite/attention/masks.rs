//! Takes what is selected from or added to attention's scores apart, into the small values that it is made of.

use egg::Id;
use excubecl_ir::{Attention, Binary, Compare, DType, KeyTest, Layout, Mask, Op, Scalar, Type};

use super::super::algebra::{compared_with_zero, is_truth};
use super::super::diagonals::Ramp;
use super::super::{Rewriter, Term};
use super::{binary, unwidened};
use crate::compose::compose_among;

/// One thing that is done to the scores.
#[derive(Clone, Copy)]
pub enum Adjustment {
    Add(Id),
    Keep(Kept),
}

/// A select that keeps a value where the predicate is as wanted, and has a constant elsewhere.
#[derive(Clone, Copy)]
pub struct Kept {
    predicate: Id,
    wanted: bool,
    fill: f64,
}

impl Kept {
    /// The select, and the value that it keeps. Of two constants, that is the greater.
    pub fn of(rw: &Rewriter, class: Id) -> Option<(Kept, Id)> {
        let Term { op: Op::Select, operands, .. } = rw.term(class) else { return None };
        let (predicate, then, otherwise) = (operands[0], operands[1], operands[2]);
        match [then, otherwise].map(|class| rw.as_float(class)) {
            [Some(fill), kept] if kept.is_none_or(|kept| kept > fill) => {
                Some((Kept { predicate, wanted: false, fill }, otherwise))
            }
            [_, fill] => Some((Kept { predicate, wanted: true, fill: fill? }, then)),
        }
    }
}

/// A class, and the index of the layout through which the scores read it.
type Read = (Id, usize);

/// A [`Mask`] whose layouts may yet be split.
#[derive(Default)]
pub struct Parts {
    tests: Vec<(KeyTest, Read)>,
    biases: Vec<Read>,
    fill: f64,
    replaces: bool,
}

impl Parts {
    pub fn operands(&self) -> impl Iterator<Item = Id> {
        self.tests.iter().map(|(_, read)| read).chain(&self.biases).map(|&(class, _)| class)
    }

    pub fn mask(&self, layout: impl Fn(usize) -> Layout) -> Mask {
        Mask {
            tests: self.tests.iter().map(|&(test, (_, at))| (test, layout(at))).collect(),
            biases: self.biases.iter().map(|&(_, at)| layout(at)).collect(),
            fill: Scalar::from_float(self.fill, DType::F32),
            replaces: self.replaces,
        }
    }
}

/// `layouts` have one shape, with the keys last, and that at `scores` walks the scores. More are added.
pub fn take_apart(rw: &mut Rewriter, layouts: &mut Vec<Layout>, scores: usize, steps: &[Adjustment]) -> Vec<Parts> {
    let spare_operands = Attention::MAX_MASK_OPERANDS - steps.len();
    let mut splitter = Splitter { rw, layouts, masks: Vec::new(), spare_operands, steps_left: MAX_STEPS };
    for &step in steps {
        match step {
            Adjustment::Add(bias) => splitter.add((bias, scores)),
            Adjustment::Keep(Kept { predicate, wanted, fill }) => {
                let tests = splitter.tests((predicate, scores), wanted);
                splitter.masks.push(Parts { tests, fill, replaces: true, ..Parts::default() });
            }
        }
    }
    splitter.masks.retain(|parts| parts.operands().next().is_some());
    splitter.masks
}

/// Bounds the search through runs of views, casts and negations.
const MAX_STEPS: usize = 64;

const LOWEST_F16: f64 = -65_504.0;

struct Splitter<'a> {
    rw: &'a mut Rewriter,
    layouts: &'a mut Vec<Layout>,
    masks: Vec<Parts>,
    spare_operands: usize,
    steps_left: usize,
}

fn spend(budget: &mut usize) -> bool {
    budget.checked_sub(1).map(|left| *budget = left).is_some()
}

impl Splitter<'_> {
    /// Reads through views and widening casts, for as long as the keys stay one axis.
    fn source(&mut self, (mut class, mut at): Read) -> Read {
        while spend(&mut self.steps_left) {
            class = unwidened(self.rw, class);
            let Some((view, source)) = self.rw.as_view(class) else { break };
            let (mut layouts, last) = ([&self.layouts[..], &self.layouts[at..=at]].concat(), self.layouts.len());
            if compose_among(&mut layouts, last, view).is_none()
                || layouts[0].shape.last() != self.layouts[0].shape.last()
            {
                break;
            }
            (*self.layouts, class, at) = (layouts, source, last);
        }
        (class, at)
    }

    fn add(&mut self, bias: Read) {
        let (mut kept, mut parts) = (self.source(bias), Parts::default());
        // A term that is 0 or the fill is applied apart, which changes no rounding of a score that it keeps.
        if let Some(terms) = binary(self.rw, kept.0, Binary::Add) {
            let terms = terms.map(|term| self.source((term, kept.1)));
            let is_mask = |at: &usize| Kept::of(self.rw, terms[*at].0).is_some_and(|(_, kept)| self.is_zero(kept));
            if let Some(at) = (0..2).find(is_mask).filter(|_| spend(&mut self.spare_operands)) {
                return [at, 1 - at].into_iter().for_each(|at| self.add(terms[at]));
            }
        }
        while let Some((select, value)) = Kept::of(self.rw, kept.0)
            && (parts.tests.is_empty() || select.fill == parts.fill)
            && (self.is_zero(value) || spend(&mut self.spare_operands))
        {
            parts.fill = select.fill;
            parts.tests.extend(self.tests((select.predicate, kept.1), select.wanted));
            kept = self.source((value, kept.1));
        }
        // Adding f16's lowest value rounds a score away, as adding f32's does, but the kernel adds in f32.
        parts.replaces = self.rw.ty(bias.0).dtype == DType::F16 && parts.fill == LOWEST_F16;
        if !self.is_zero(kept.0) {
            parts.biases = self.terms(kept);
        }
        self.masks.push(parts);
    }

    fn is_zero(&self, class: Id) -> bool {
        self.rw.as_float(class) == Some(0.0)
    }

    /// Values whose sum, from the left, is this one.
    fn terms(&mut self, sum: Read) -> Vec<Read> {
        let varies = |terms: &[Id; 2]| terms.iter().all(|&term| self.rw.as_constant(term).is_none());
        let terms = binary(self.rw, sum.0, Binary::Add).filter(varies).filter(|_| spend(&mut self.spare_operands));
        let Some(terms) = terms else { return vec![self.stored(sum)] };
        let [a, b] = terms.map(|term| self.source((term, sum.1)));
        let [first, last] = if binary(self.rw, b.0, Binary::Add).is_some() { [b, a] } else { [a, b] };
        [self.terms(first), vec![self.stored(last)]].concat()
    }

    /// The same, but a constant is stored only once.
    fn stored(&mut self, (class, at): Read) -> Read {
        let Some(scalar) = self.rw.as_constant(class) else { return (class, at) };
        self.layouts.push(Layout::uniform(&self.layouts[at].shape, 0));
        (self.rw.constant(scalar, Type::new(self.rw.ty(class).dtype, 1)), self.layouts.len() - 1)
    }

    /// Tests that all pass exactly where a u8 is true, or where it is false.
    fn tests(&mut self, predicate: Read, wanted: bool) -> Vec<(KeyTest, Read)> {
        let (class, at) = self.source(predicate);
        let term = self.rw.term(class).clone();
        if self.rw.as_constant(class).is_some_and(|scalar| (scalar.0 != 0) == wanted) {
            return Vec::new();
        }
        if let Some(inner) = compared_with_zero(self.rw, &term).filter(|&inner| self.rw.ty(inner).dtype == DType::U8)
            && spend(&mut self.steps_left)
        {
            return self.tests((inner, at), wanted == (term.op == Op::Compare(Compare::NotEqual)));
        }
        let needs_both = match term.op {
            Op::Binary(Binary::BitwiseAnd | Binary::Multiply) => {
                wanted && term.operands.iter().all(|&operand| is_truth(self.rw, operand))
            }
            Op::Binary(Binary::Min) => wanted,
            Op::Binary(Binary::BitwiseOr | Binary::Max) => !wanted,
            _ => false,
        };
        if needs_both && spend(&mut self.spare_operands) {
            return term.operands.iter().flat_map(|&operand| self.tests((operand, at), wanted)).collect();
        }
        let (test, read) = self.limit(&term, at).unwrap_or_else(|| (KeyTest::NonZero, self.stored((class, at))));
        vec![(if wanted { test } else { test.negated() }, read)]
    }

    /// A comparison of the key's index with an integer for each query, such as its own position.
    fn limit(&mut self, term: &Term, at: usize) -> Option<(KeyTest, Read)> {
        let Op::Compare(op @ (Compare::Less | Compare::LessEqual)) = term.op else { return None };
        let sides = [0, 1].map(|side| self.source((term.operands[side], at)));
        let (side, first) = (0..2).find_map(|side| Some((side, self.first_index(sides[side])?)))?;
        let (bound, at) = self.stored(sides[1 - side]);
        let (ty, (keys, step)) = (self.rw.ty(bound), self.layouts[at].axes().last()?);
        let fits = first.abs() + (keys as i128) < i128::from(i32::MAX);
        (step == 0 && fits && !ty.dtype.is_float()).then_some(())?;

        // `index <= bound` and `bound < index` part the keys after the bound, and the other two at it.
        let is_after = (side == 0) == (op == Compare::LessEqual);
        let bound = self.rw.clamped(bound, first - 1, first + keys as i128);
        let ty = self.rw.ty(bound);
        let shift = self.rw.constant(Scalar::from_integer(i128::from(is_after) - first, ty.dtype), ty);
        let bound = self.rw.add(Op::Binary(Binary::Add), &[bound, shift], ty);
        Some((if side == 0 { KeyTest::Before } else { KeyTest::From }, (bound, at)))
    }

    /// Its value at the first key, if it counts the keys.
    fn first_index(&self, (class, at): Read) -> Option<i128> {
        let (layout, Ramp::From(start)) = (&self.layouts[at], Ramp::of(self.rw, class)?) else { return None };
        let (&step, outer) = layout.strides.split_last()?;
        (step == 1 && outer.iter().all(|&stride| stride == 0)).then_some(start + layout.offset as i128)
    }
}
