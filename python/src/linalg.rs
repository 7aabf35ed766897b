//! The array module's linear algebra, on patches.
//!
//! The solvers take only double precision, in which NumPy's also compute.

use std::sync::RwLockReadGuard;

use farspan::array::ndarray::SliceInfoElem;
use farspan::array::untyped::Run;
use farspan::array::{Norm, Patch, PatchMut};
use farspan::raw::ElementType;
use farspan::{Element, Result};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::element::{number, with_type};
use crate::index::Selection;
use crate::storage::{AnyArray, Storage};
use crate::view::View;
use crate::wait::collective;

/// The fields of the package's `Patch`.
#[derive(FromPyObject)]
pub struct PatchFields<'py> {
    array: Bound<'py, View>,
    /// An integer or a slice for each axis.
    key: Bound<'py, PyAny>,
}

/// A patch that needs no GIL.
struct Operand<'a> {
    view: &'a View,
    slices: Vec<SliceInfoElem>,
}

/// An operand that is locked for reading.
struct Input<'a> {
    operand: Operand<'a>,
    array: RwLockReadGuard<'a, Box<dyn AnyArray>>,
}

impl PatchFields<'_> {
    fn element(&self) -> ElementType {
        self.array.get().storage.get().element
    }

    fn operand(&self) -> PyResult<Operand<'_>> {
        let (view, mut selection) = (self.array.get(), Selection::default());
        (selection.parse(&self.key, &view.shape))
            .ok_or_else(|| PyIndexError::new_err("not a patch"))?;
        let slices = selection.runs.iter().map(ndarray_slice).collect();
        Ok(Operand { view, slices })
    }

    fn input(&self) -> PyResult<Input<'_>> {
        Ok(Input {
            operand: self.operand()?,
            array: self.array.get().storage.get().read()?,
        })
    }

    /// It must not be one of the `inputs`, whose locks it would wait for.
    fn output(&self, inputs: &[&Self]) -> PyResult<Operand<'_>> {
        let storage = &self.array.get().storage;
        if inputs
            .iter()
            .any(|input| input.array.get().storage.is(storage))
        {
            return Err(PyValueError::new_err("the result is also an operand"));
        }
        self.operand()
    }
}

fn ndarray_slice(&(run, kept): &(Run, Option<usize>)) -> SliceInfoElem {
    let (first, step) = (run.first as isize, if run.count > 1 { run.step } else { 1 });
    let last = first + (run.count as isize - 1) * step;
    match (kept, run.count) {
        (None, _) => SliceInfoElem::Index(first),
        (_, 0) => (0..0).into(),
        // For a negative step, ndarray starts from the end of an ascending range.
        _ => SliceInfoElem::Slice {
            start: first.min(last),
            end: Some(first.max(last) + 1),
            step,
        },
    }
}

impl Input<'_> {
    fn patch<T: Element>(&self) -> Result<Patch<'_, T>> {
        let whole = self
            .array
            .typed()?
            .as_patch()
            .permuted(&self.operand.view.axes)?;
        whole.patch(&self.operand.slices)
    }
}

impl Operand<'_> {
    /// Collective. Has `change` write the patch.
    fn write<T: Element>(
        &self,
        py: Python,
        change: impl FnOnce(PatchMut<T>) -> Result<()> + Send,
    ) -> PyResult<()> {
        collective(py, || {
            let mut array = self.view.storage.get().write();
            let whole = array
                .typed_mut()?
                .as_patch_mut()
                .permuted(&self.view.axes)?;
            change(whole.patch(&self.slices)?)
        })
    }
}

/// `out = alpha * a * b + beta * out`, by the indices of `pattern`.
#[pyfunction]
pub fn contract(
    py: Python,
    pattern: &str,
    patches: (PatchFields, PatchFields, PatchFields),
    alpha: &[u8],
    beta: &[u8],
) -> PyResult<()> {
    let (a, b, out) = patches;
    let (result, a, b) = (out.output(&[&a, &b])?, &a.input()?, &b.input()?);
    with_type!(out.element(), T in floats => {
        let (alpha, beta) = (number::<T>(alpha)?, number(beta)?);
        result.write(py, |mut out| out.contract(pattern, alpha, a.patch()?, b.patch()?, beta))
    })
}

#[pyfunction]
pub fn symmetrize(py: Python, a: PatchFields) -> PyResult<()> {
    with_type!(a.element(), T in floats => a.operand()?.write::<T>(py, |mut a| a.symmetrize()))
}

#[pyfunction]
pub fn vdot<'py>(py: Python<'py>, a: PatchFields, b: PatchFields) -> PyResult<Bound<'py, PyBytes>> {
    let (left, right) = (&a.input()?, &b.input()?);
    with_type!(a.element(), T in floats => {
        let sum = collective(py, || left.patch::<T>()?.dot_conjugated(right.patch()?))?;
        Ok(PyBytes::new(py, bytemuck::bytes_of(&sum)))
    })
}

#[pyfunction]
pub fn norm(py: Python, a: PatchFields, kind: &str) -> PyResult<f64> {
    let norm = match kind {
        "euclidean" => Norm::Euclidean,
        "sum" => Norm::Sum,
        "max" => Norm::Max,
        "columns" => Norm::One,
        "rows" => Norm::Infinity,
        _ => return Err(PyValueError::new_err(format!("there is no norm {kind:?}"))),
    };
    let input = &a.input()?;
    with_type!(a.element(), T in floats => collective(py, || input.patch::<T>()?.norm(norm)))
}

/// Replaces `a` by its lower factor.
#[pyfunction]
pub fn cholesky(py: Python, a: PatchFields) -> PyResult<()> {
    with_type!(a.element(), T in doubles => a.operand()?.write::<T>(py, |mut a| a.cholesky()))
}

/// Replaces `b` by the solution.
#[pyfunction]
pub fn solve(py: Python, a: PatchFields, b: PatchFields, is_definite: bool) -> PyResult<()> {
    let (result, a) = (b.output(&[&a])?, &a.input()?);
    with_type!(b.element(), T in doubles => result.write::<T>(py, |mut b| match is_definite {
        true => b.solve_cholesky(a.patch()?),
        false => b.solve(a.patch()?),
    }))
}

/// The eigenvalues, and the eigenvectors in regular blocks.
#[pyfunction]
pub fn eigh(py: Python, a: PatchFields, b: Option<PatchFields>) -> PyResult<(Vec<f64>, Storage)> {
    let (matrix, metric) = (
        &a.input()?,
        &b.as_ref().map(PatchFields::input).transpose()?,
    );
    with_type!(a.element(), T in doubles => {
        let (values, vectors) = collective(py, || match metric {
            Some(metric) => matrix.patch::<T>()?.eigh_generalized(metric.patch()?),
            None => matrix.patch::<T>()?.eigh(),
        })?;
        Ok((values, Storage::new(vectors.into_dyn(), numpy::dtype::<T>(py).unbind())))
    })
}
