//! Buffers, and running programs on them.
