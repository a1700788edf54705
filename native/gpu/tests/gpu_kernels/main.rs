//! The GPU's kernels against the CPU's, on the first adapter. A kernel that the GPU refuses fails its test.

#[path = "../support/adapter.rs"]
mod adapter;
mod device;
mod elementwise;
mod fast_math;
mod fused;
mod harness;
mod host;
mod matrix_units;
mod narrow;
mod products;
mod quantized;
mod rounding;
mod routines;
mod shapes;
mod stored;
mod strict;
mod translation;
