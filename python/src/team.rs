//! Teams and their collectives, which work in place on arrays that the package has made for them.

use std::sync::Arc;

use bytemuck::try_cast_slice_mut;
use farspan::{Element, Op};
use numpy::{PyArray1, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::packed_bytes;
use crate::deferred::Deferred;
use crate::element::{element_type, with_type};
use crate::error::exception;
use crate::mutex::Mutexes;
use crate::wait::{collective, detached};

#[pyclass(frozen, module = "farspan._core")]
pub struct Team(pub Deferred<farspan::Team>);

impl From<farspan::Team> for Team {
    fn from(team: farspan::Team) -> Self {
        Self(Deferred::new(team))
    }
}

/// The elements of `array`, which a method of [`Team`] may ask for once.
#[expect(clippy::mut_from_ref, reason = "the memory is NumPy's")]
fn elements<'a, T: Element>(array: &'a Bound<PyUntypedArray>) -> PyResult<&'a mut [T]> {
    // SAFETY: the package passes each call an array of its own, and the call makes one slice of it.
    let bytes = unsafe { packed_bytes(array) }?;
    if bytes.is_empty() {
        return Ok(&mut []);
    }
    try_cast_slice_mut(bytes).map_err(|cause| PyValueError::new_err(cause.to_string()))
}

fn operation(name: &str) -> PyResult<Op> {
    let all = [
        Op::Sum,
        Op::Product,
        Op::Min,
        Op::Max,
        Op::And,
        Op::Or,
        Op::Xor,
    ];
    all.into_iter()
        .find(|op| op.to_string() == name)
        .ok_or_else(|| {
            let names = all.map(|op| op.to_string()).join(", ");
            PyValueError::new_err(format!("op must be one of {names}, not {name:?}"))
        })
}

#[pymethods]
impl Team {
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank()
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.size()
    }

    fn world_rank(&self, rank: usize) -> PyResult<usize> {
        self.0.world_rank(rank).map_err(exception)
    }

    fn node_of(&self, rank: usize) -> PyResult<usize> {
        self.0.node_of(rank).map_err(exception)
    }

    fn fence(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.fence_all())
    }

    fn barrier(&self, py: Python) -> PyResult<()> {
        collective(py, || self.0.barrier())
    }

    fn split(&self, py: Python, colour: Option<usize>, key: i64) -> PyResult<Option<Self>> {
        Ok(collective(py, || self.0.split(colour, key))?.map(Self::from))
    }

    fn mutexes(&self, py: Python, count: usize) -> PyResult<Mutexes> {
        let mutexes = collective(py, || self.0.mutexes(count))?;
        Ok(Mutexes(Deferred::new(Arc::new(mutexes))))
    }

    fn broadcast(&self, data: &Bound<PyUntypedArray>, root: usize) -> PyResult<()> {
        let bytes = elements::<u8>(data)?;
        collective(data.py(), || self.0.broadcast(root, bytes))
    }

    /// Every member's bytes, joined.
    fn collect<'py>(&self, py: Python<'py>, mine: &[u8]) -> PyResult<Bound<'py, PyArray1<u8>>> {
        Ok(PyArray1::from_vec(
            py,
            collective(py, || self.0.collect(mine))?,
        ))
    }

    /// For all members if there is no `root`.
    fn reduce(&self, data: &Bound<PyUntypedArray>, op: &str, root: Option<usize>) -> PyResult<()> {
        let op = operation(op)?;
        with_type!(element_type(&data.dtype())?, T in any => {
            let values = elements::<T>(data)?;
            collective(data.py(), || match root {
                Some(root) => self.0.reduce_in_place(root, op, values),
                None => self.0.all_reduce_in_place(op, values),
            })
        })
    }

    fn prefix_sum(&self, data: &Bound<PyUntypedArray>, exclusive: bool) -> PyResult<()> {
        let operand = farspan::raw::Operand::Element(element_type(&data.dtype())?);
        let bytes = elements::<u8>(data)?;
        collective(data.py(), || {
            farspan::raw::prefix_sum(&self.0, operand, bytes, !exclusive)
        })
    }

    fn all_to_all(&self, data: &Bound<PyUntypedArray>, outgoing: &[u8]) -> PyResult<()> {
        let incoming = elements::<u8>(data)?;
        collective(data.py(), || self.0.all_to_all(outgoing, incoming))
    }
}
