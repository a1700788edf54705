//! The GPU's kernels against the CPU's, on the first adapter. A kernel that the GPU refuses fails its test.

#[path = "../support/adapter.rs"]
mod adapter;
mod device;
mod elementwise;
mod fused;
mod harness;
mod narrow;
mod products;
mod rounding;
mod routines;
mod shapes;
