//! `libarmci`: the ARMCI interface for C, binary compatible with ARMCI-MPI 0.3.1.
//!
//! The headers in `include/` describe each call. This crate only turns their arguments into
//! farspan's, and farspan's errors into a message and the end of the job. Without the feature
//! `mpi` it is empty.
//!
//! An `unsafe fn` without a safety section takes the C caller's pointers, which are null or what
//! the header says.

#![cfg_attr(not(feature = "mpi"), allow(missing_docs))]
#![cfg(feature = "mpi")]

#[macro_use]
mod export;

mod argument;
mod collective;
mod comm;
mod domain;
mod group;
mod handle;
mod index;
mod library;
mod memory;
mod message;
mod mutex;
mod strided;
mod synchronize;
mod transfer;
mod vector;
