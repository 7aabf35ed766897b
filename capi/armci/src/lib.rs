//! `libarmci`: the ARMCI interface for C, binary compatible with ARMCI-MPI 0.3.1.
//!
//! The headers in `include/` describe each call. Without the feature `mpi` this crate is empty.
//!
//! `entries/` has the exported functions. They turn C's pointers into slices and validated
//! transfers, find the `Library`, and call the other modules, which are its parts and do not know
//! of it. An error becomes a message and the end of the job.

#![cfg_attr(not(feature = "mpi"), allow(missing_docs))]
#![cfg(feature = "mpi")]

#[macro_use]
mod argument;
#[macro_use]
mod export;

mod collective;
mod domain;
mod entries;
mod group;
mod handle;
mod library;
mod local;
mod memory;
mod message;
mod mutex;
mod notify;
mod strided;
mod vector;
