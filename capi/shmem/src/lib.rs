//! The inside of libshmem: OpenSHMEM on farspan.
//!
//! The library's routines are C, generated from the tables in `c/`. Each calls one of the untyped
//! functions in `entries/`, with a `Call` that says which routine it is and for which type. Those
//! turn C's pointers into slices and validated transfers, find the `Library`, and call the other
//! modules, which are its parts and do not know of it. An error ends the job with a message.

/// A [`farspan::Error::Invalid`] with a formatted message, which is made off the caller's fast path.
/// The variant is made inline: otherwise the compiler could not tell the result from an `Ok`.
macro_rules! invalid {
    ($($format:tt)*) => {
        farspan::Error::Invalid(farspan::raw::cold(move || format!($($format)*)))
    };
}

mod active_sets;
mod call;
mod contexts;
mod entries;
mod environment;
mod executable;
mod exit;
mod handles;
mod heap;
mod library;
mod symmetric;
mod teams;
