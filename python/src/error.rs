//! The library's errors as Python exceptions.

use std::io::ErrorKind;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::{PyErr, create_exception, import_exception};

create_exception!(
    farspan,
    Error,
    PyRuntimeError,
    "The job could not start, has ended, or has lost a connection."
);
create_exception!(
    farspan,
    MismatchError,
    Error,
    "The members of a team did not make the same collective call. Its later ones fail too."
);
import_exception!(numpy.linalg, LinAlgError);

pub fn exception(error: farspan::Error) -> PyErr {
    use farspan::Error::*;
    let message = error.to_string();
    match error {
        // It is what `numpy.load` raises for a damaged file.
        Io(cause) if cause.kind() == ErrorKind::InvalidData => PyValueError::new_err(message),
        Io(cause) => cause.into(),
        BadRank { .. } | Invalid(_) | Layout(_) | Setting { .. } => PyValueError::new_err(message),
        Singular(_) | Indefinite(_) => LinAlgError::new_err(message),
        OutOfMemory(_) => PyMemoryError::new_err(message),
        Mismatch(_) => MismatchError::new_err(message),
        _ => Error::new_err(message),
    }
}
