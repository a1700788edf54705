//! Contractions and attention on the CPU.
