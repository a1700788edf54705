//! Builds graphs from Nx traces and named kernels.
