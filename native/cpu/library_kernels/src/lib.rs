//! Scatter, scan, sort, FFT and decompositions on the CPU.
