//! Graph nodes as egg sees them.

use egg::{Analysis, DidMerge, EGraph, Id, Language};
use excubecl_ir::{Op, Type};
use smallvec::SmallVec;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub op: Op,
    pub operands: SmallVec<[Id; 4]>,
    pub ty: Type,
    /// Tells apart terms with effects, which must not be merged. 0 for the rest.
    pub serial: usize,
}

impl Language for Term {
    type Discriminant = std::mem::Discriminant<Op>;

    fn discriminant(&self) -> Self::Discriminant {
        std::mem::discriminant(&self.op)
    }

    fn matches(&self, other: &Self) -> bool {
        (&self.op, self.ty, self.serial, self.len()) == (&other.op, other.ty, other.serial, other.len())
    }

    fn children(&self) -> &[Id] {
        &self.operands
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.operands
    }
}

/// Keeps each class's best form.
#[derive(Default)]
pub struct Forms;

#[derive(Debug)]
pub struct Class {
    /// A rule's result enters before the term that it improves, so the oldest form is the most rewritten.
    pub best: Term,
    /// When `best` entered, which is after its operands did.
    pub age: usize,
}

impl Analysis<Term> for Forms {
    type Data = Class;

    fn make(_: &mut EGraph<Term, Self>, term: &Term, id: Id) -> Class {
        Class { best: term.clone(), age: id.into() }
    }

    fn merge(&mut self, kept: &mut Class, other: Class) -> DidMerge {
        if other.age < kept.age {
            *kept = other;
        }
        // No class's data depends on another's, so nothing needs to be made again.
        DidMerge(false, false)
    }
}
