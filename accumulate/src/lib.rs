//! The accumulate kernels of farspan.
