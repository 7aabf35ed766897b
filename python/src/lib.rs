//! `farspan._core`, the extension module under the Python package.
//!
//! It has what must be fast or needs `unsafe`. NumPy's rules, the argument checks that give good
//! messages, and the documentation are in the package. Whatever Python passes here is still checked.

mod buffer;
mod deferred;
mod element;
mod error;
mod in_flight;
mod index;
mod job;
mod linalg;
mod mutex;
mod storage;
mod team;
mod view;
mod wait;

#[pyo3::pymodule]
mod _core {
    #[pymodule_export]
    use crate::{
        error::{Error, MismatchError},
        in_flight::InFlight,
        job::{abort, check_launched_alone, default_ranks, finish, launch, mpi_variable, start},
        linalg::{cholesky, contract, eigh, norm, solve, symmetrize, vdot},
        mutex::{Guard, Mutexes},
        storage::Storage,
        team::Team,
        view::View,
        wait::note_fork,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
