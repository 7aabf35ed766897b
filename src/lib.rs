//! One-sided strided remote memory access.
