//! The GPU's kernels against the CPU's, on the first adapter. A kernel that the GPU refuses fails its test.

mod device;
mod elementwise;
mod fused;
mod harness;
mod products;
mod routines;
mod shapes;
