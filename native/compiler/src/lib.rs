//! Rewrites, fuses and plans a graph into a program.
