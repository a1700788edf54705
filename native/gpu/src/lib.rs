//! Turns one kernel into CubeCL and launches it.
