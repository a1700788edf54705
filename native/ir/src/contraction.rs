//! Matrix products over strided operands. A convolution is one whose left operand is a window view.

use serde::{Deserialize, Serialize};

use crate::{Dims, Layout, coalesce_together};

/// `result[out(i)]` is the sum of `lhs[lhs(i)] * rhs[rhs(i)]` over the indices `i` of one shared shape.
///
/// `out` has stride 0 on the summed axes, and on the others reorders the whole result.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contraction {
    pub lhs: Layout,
    pub rhs: Layout,
    pub out: Layout,
}

/// What an axis is to a batch of matrix products. It follows from which operands move along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Batch,
    Row,
    Column,
    Depth,
}

impl Contraction {
    pub fn role(&self, axis: usize) -> Role {
        match (self.out.strides[axis], self.lhs.strides[axis], self.rhs.strides[axis]) {
            (0, _, _) => Role::Depth,
            (_, _, 0) => Role::Row,
            (_, 0, _) => Role::Column,
            _ => Role::Batch,
        }
    }

    pub fn axes(&self, role: Role) -> impl Iterator<Item = usize> + '_ {
        (0..self.out.rank()).filter(move |&axis| self.role(axis) == role)
    }

    /// The product of the sizes of the axes that have this role.
    pub fn size(&self, role: Role) -> usize {
        self.axes(role).map(|axis| self.out.shape[axis]).product()
    }

    pub fn swapped(&self) -> Contraction {
        Contraction { lhs: self.rhs.clone(), rhs: self.lhs.clone(), out: self.out.clone() }
    }

    /// The same contraction with its axes in the order of [`Role`], and as few as possible.
    pub fn normalized(&self) -> Contraction {
        let mut order: Dims = (0..self.out.rank()).collect();
        crate::sort_indices(&mut order, |axis| {
            (self.role(axis), -self.out.strides[axis], -self.lhs.strides[axis].abs())
        });
        let [mut lhs, mut rhs, mut out] =
            [&self.lhs, &self.rhs, &self.out].map(|layout| layout.select(order.iter().copied()));
        let same_role = |at: usize| at > 0 && self.role(order[at]) == self.role(order[at - 1]);
        coalesce_together(&mut [&mut lhs, &mut rhs, &mut out], same_role);
        Contraction { lhs, rhs, out }
    }
}
