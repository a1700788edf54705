//! The SIMD interpreter for fused kernels.
