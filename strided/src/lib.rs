//! The strided kernels of farspan.
