//! Runs one kernel on host memory.
