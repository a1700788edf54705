//! The excubecl command.
