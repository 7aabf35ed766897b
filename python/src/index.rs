//! NumPy's basic indices: integers, slices, `None` and `...`.

use farspan::array::untyped::Run;
use numpy::{PyArrayDescrMethods, PyUntypedArray, dtype};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PySlice, PyTuple};

use crate::buffer::Axes;

/// NumPy's limit for a result.
const MAX_AXES: usize = 64;

/// What a basic index selects.
#[derive(Default)]
pub struct Selection {
    /// For each axis of the array: its indices, and its axis in the result if it has one.
    pub runs: Axes<(Run, Option<usize>)>,
    /// The shape of the result.
    pub shape: Axes<usize>,
    /// Whether NumPy gives a scalar for it, rather than an array without axes.
    pub is_scalar: bool,
}

impl Selection {
    /// Reads `key` for an array of `shape`. It is `None` for an advanced index and for a mistake,
    /// both of which the package handles with NumPy's help.
    #[inline]
    pub fn parse(&mut self, key: &Bound<PyAny>, shape: &[usize]) -> Option<()> {
        let entries: Axes<Borrowed<PyAny>> = match key.cast::<PyTuple>() {
            Ok(tuple) => tuple.iter_borrowed().collect(),
            Err(_) => std::iter::once(key.as_borrowed()).collect(),
        };
        let (ellipsis, mut has_ellipsis) = (key.py().Ellipsis(), false);
        let selects = |entry: &&Borrowed<PyAny>| !entry.is_none() && !entry.is(&ellipsis);
        let unnamed = (shape.len()).checked_sub(entries.iter().filter(selects).count())?;
        for entry in &entries {
            if let Ok(slice) = entry.cast::<PySlice>() {
                let indices = slice.indices(shape[self.runs.len()] as isize).ok()?;
                self.keep(indices.start as usize, indices.step, indices.slicelength);
            } else if entry.is_none() {
                self.shape.push(1);
            } else if entry.is(&ellipsis) {
                (!std::mem::replace(&mut has_ellipsis, true)).then_some(())?;
                self.keep_whole(shape, unnamed);
            } else {
                let first = position(entry, shape[self.runs.len()])?;
                self.runs.push((run(first, 1, 1), None));
            }
        }
        self.keep_whole(shape, shape.len() - self.runs.len());
        self.is_scalar = self.shape.is_empty() && !has_ellipsis;
        (self.shape.len() <= MAX_AXES).then_some(())
    }

    #[inline]
    fn keep(&mut self, first: usize, step: isize, count: usize) {
        (self.runs).push((run(first, step, count), Some(self.shape.len())));
        self.shape.push(count);
    }

    #[inline]
    fn keep_whole(&mut self, shape: &[usize], axes: usize) {
        (0..axes).for_each(|_| self.keep(0, 1, shape[self.runs.len()]));
    }
}

#[inline]
fn run(first: usize, step: isize, count: usize) -> Run {
    Run {
        first,
        step,
        count,
        stride: 0,
    }
}

/// What `entry` selects on an axis of `len`, if it is an integer within it.
#[inline]
fn position(entry: &Bound<PyAny>, len: usize) -> Option<usize> {
    // Before NumPy 2.3 its booleans convert to integers too.
    let is_other = || {
        entry.is_instance_of::<PyBool>()
            || entry.is_instance_of::<PyUntypedArray>()
            || entry.get_type().is(dtype::<bool>(entry.py()).typeobj())
    };
    if !entry.is_exact_instance_of::<PyInt>() && is_other() {
        return None;
    }
    Some(from_start(entry.extract().ok()?, len)).filter(|&position| position < len)
}

/// A negative index counts from the end. One before the start gives a position past the end.
#[inline]
pub fn from_start(index: isize, len: usize) -> usize {
    (index as usize).wrapping_add(if index < 0 { len } else { 0 })
}
