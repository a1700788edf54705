//! Compares products and attention with plain f64 loops, on every instruction set that the host has.

mod attention;
mod operands;
mod product;
mod winograd;
