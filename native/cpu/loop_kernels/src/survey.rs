//! What is found out once for all the loops of a program.

use std::cell::OnceCell;

use excubecl_ir::{Kernel, Program, Spans};

use crate::unroll::{Small, as_small};

pub struct Survey<'a> {
    pub literals: &'a [&'a [u8]],
    pub spans: Spans,
    kernels: &'a [Kernel],
    /// For each kernel, once a loop launches it.
    small: Vec<OnceCell<Option<Small>>>,
}

impl<'a> Survey<'a> {
    pub fn new(program: &'a Program, literals: &'a [&'a [u8]]) -> Survey<'a> {
        Survey {
            literals,
            spans: Spans::new(program),
            kernels: &program.kernels,
            small: vec![OnceCell::new(); program.kernels.len()],
        }
    }

    pub fn small(&self, kernel: usize) -> Option<Small> {
        *self.small[kernel].get_or_init(|| as_small(&self.kernels[kernel]))
    }
}
