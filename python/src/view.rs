//! Gets, puts and accumulates between a distributed array and NumPy's memory.

use farspan::array::untyped::{Run, UntypedArray};
use farspan::raw::{Action, Level, Mode, Place, Places, Plan, Shape, Transfer, Update, Vector};
use farspan::{Layout, Result};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::buffer::{self, Axes, Buffer};
use crate::error::exception;
use crate::in_flight::{self, InFlight};
use crate::index::{Selection, from_start};
use crate::storage::Storage;
use crate::wait;

/// A copy of up to this many bytes is over sooner than another thread would give the GIL back. A
/// write of that size to another node is copied at once, so it needs no request that can be awaited.
const SMALL_BYTES: usize = 32 << 10;
/// The most elements of an index list whose places are held at a time.
const BATCH: usize = 1 << 18;

/// An array with its axes in some order: the base class of the package's `Array`.
#[pyclass(frozen, subclass, mapping, module = "farspan._core")]
pub struct View {
    #[pyo3(get, name = "_storage")]
    pub storage: Py<Storage>,
    /// The storage's axis for each of its own.
    pub axes: Axes<usize>,
    pub shape: Axes<usize>,
}

/// What to do, apart from where.
#[derive(Clone, Copy)]
struct Operation<'a> {
    action: Action<'a>,
    is_blocking: bool,
}

impl Operation<'_> {
    const GET: Self = Self::blocking(Action::Get);
    const PUT: Self = Self::blocking(Action::Put);

    const fn blocking(action: Action<'_>) -> Operation<'_> {
        Operation {
            action,
            is_blocking: true,
        }
    }

    #[inline]
    fn is_get(self) -> bool {
        matches!(self.action, Action::Get)
    }

    /// The source and the destination.
    #[inline]
    fn orient<T>(self, local: T, remote: T) -> (T, T) {
        if self.is_get() {
            (remote, local)
        } else {
            (local, remote)
        }
    }

    /// # Safety
    /// The local side of `shape`, based at `local`, is in the buffer of `flight`, which for a get is
    /// writable.
    #[inline]
    unsafe fn start(
        self,
        (array, flight): (UntypedArray, &mut InFlight),
        remote: Place,
        is_on_node: bool,
        local: *mut u8,
        shape: Shape,
    ) -> Result<()> {
        // Ctrl-C ends the job in a blocking transfer, but only the wait for a request.
        let is_immediate = is_on_node || !self.is_get() && shape.bytes() <= SMALL_BYTES;
        let mode = match self.is_blocking && is_immediate {
            true => Mode::Blocking,
            false => Mode::NonBlocking,
        };
        // SAFETY: `flight` keeps its buffer alive until the transfer is complete.
        let transfer = unsafe { Transfer::from_raw(self.action, remote, local, shape, None) }?;
        flight.submit(array.team, transfer, mode)
    }
}

impl View {
    /// The memory of `values`, if it has this array's dtype, allows `operation`, and is apart from
    /// the rank's own block, which the operation might change before it has been read.
    #[inline]
    fn usable(
        &self,
        array: UntypedArray,
        operation: Operation,
        values: &Bound<PyAny>,
    ) -> Option<Buffer> {
        let (storage, values) = (self.storage.get(), values.cast::<PyUntypedArray>().ok()?);
        let (buffer, own) = (Buffer::of(values), array.allocation.as_ptr().addr());
        let addresses = buffer.addresses(storage.element.bytes());
        let is_apart =
            addresses.end <= own || own + array.allocation.own().bytes() <= addresses.start;
        let has_dtype = values.dtype().is_equiv_to(storage.dtype.bind(values.py()));
        (has_dtype && is_apart && (buffer.is_writable || !operation.is_get())).then_some(buffer)
    }

    /// Moves a patch. It is `None` if `values` cannot be used as it is, and nothing has been done.
    #[inline]
    fn move_patch(
        &self,
        operation: Operation,
        selection: &Selection,
        values: &Bound<PyAny>,
    ) -> PyResult<Option<InFlight>> {
        let storage = self.storage.get();
        let (array, bytes) = (storage.read()?, storage.element.bytes());
        let array = array.untyped();
        let Some(buffer) = self.usable(array, operation, values) else {
            return Ok(None);
        };
        let Some(runs) = self.runs(selection, &buffer, !operation.is_get()) else {
            return Ok(None);
        };
        let (mut flight, buffer) = (InFlight::new(values), &buffer);
        let mut run = || {
            array.for_each_piece(&runs, &mut |rank, remote, offset, strides| {
                let target = array.allocation.target(rank)?;
                let plan = plan(operation, remote, strides, bytes)?;
                let (place, is_on_node) = (
                    target.at(remote.offset() * bytes),
                    target.mapped().is_some(),
                );
                let (local, shape) = (buffer.first.wrapping_offset(offset), Shape::of(&plan));
                // SAFETY: the runs have the buffer's lengths and strides, or strides of 0, and the
                // pieces are cut from them. `usable` has checked the rest.
                unsafe { operation.start((array, &mut flight), place, is_on_node, local, shape) }
            })?;
            if operation.is_blocking {
                flight.drain()
            } else {
                Ok(())
            }
        };
        match storage.is_on_node && selection.shape.iter().product::<usize>() * bytes <= SMALL_BYTES
        {
            true => run().map_err(exception)?,
            false => wait::detached(values.py(), run)?,
        }
        Ok(Some(flight))
    }

    /// The runs of the storage's axes, if `buffer` has the selection's shape, or `broadcasts` to it.
    #[inline]
    fn runs(&self, selection: &Selection, buffer: &Buffer, broadcasts: bool) -> Option<Axes<Run>> {
        let added = selection.shape.len().checked_sub(buffer.shape.len())?;
        let mut lengths = buffer.shape.iter().zip(&selection.shape[added..]);
        let fits = lengths.all(|(len, wanted)| len == wanted || broadcasts && *len == 1);
        (fits && (broadcasts || added == 0)).then_some(())?;
        let mut runs = Axes::from_elem(Run::default(), self.axes.len());
        for (&axis, &(run, kept)) in self.axes.iter().zip(&selection.runs) {
            let in_buffer = kept.and_then(|kept| kept.checked_sub(added));
            let stride = in_buffer
                .filter(|&at| buffer.shape[at] > 1)
                .map_or(0, |at| buffer.strides[at]);
            runs[axis] = Run { stride, ..run };
        }
        Some(runs)
    }

    /// Moves each element of `buffer` to or from the index that `indices` have in its place.
    fn move_elements(
        &self,
        (array, flight): (UntypedArray, &mut InFlight),
        operation: Operation,
        indices: &[Buffer],
        buffer: &Buffer,
    ) -> Result<()> {
        let bytes = self.storage.get().element.bytes();
        let lowest = buffer.first.with_addr(buffer.addresses(bytes).start);
        let mut indices: Vec<_> = indices.iter().map(Buffer::elements).collect();
        let mut elements = buffer.elements().peekable();
        let mut index = Axes::from_elem(0, self.axes.len());
        // By owner: offsets in the buffer, and positions in the owner's part.
        let mut lists = vec![(Vec::new(), Vec::new()); array.team.size()];
        while elements.peek().is_some() {
            for element in elements.by_ref().take(BATCH) {
                for ((entries, &axis), &len) in indices.iter_mut().zip(&self.axes).zip(&self.shape)
                {
                    let entry = entries.next().expect("the shapes are equal");
                    // SAFETY: it is an element of a live array of `isize`.
                    index[axis] =
                        from_start(unsafe { entry.cast::<isize>().read_unaligned() }, len);
                }
                let (rank, position) = array.locate(&index)?;
                lists[rank].0.push(element.addr() - lowest.addr());
                lists[rank].1.push(position);
            }
            for (rank, (offsets, positions)) in lists.iter_mut().enumerate() {
                if offsets.is_empty() {
                    continue;
                }
                let listed = |indices, unit| Places::Listed {
                    indices,
                    origin: 0,
                    unit,
                };
                let (src, dst) = operation.orient(listed(offsets, 1), listed(positions, bytes));
                let (vector, target) = (
                    Vector::new(bytes, offsets.len(), src, dst)?,
                    array.allocation.target(rank)?,
                );
                let (shape, is_on_node) = (Shape::Vector(&vector), target.mapped().is_some());
                // SAFETY: the offsets are those of the buffer's elements, which `usable` has checked.
                unsafe {
                    operation.start((array, flight), target.at(0), is_on_node, lowest, shape)
                }?;
                offsets.clear();
                positions.clear();
            }
            // Where an index repeats, the later value must win, and only a wait orders two puts.
            let needs_order = matches!(operation.action, Action::Put) && elements.peek().is_some();
            if operation.is_blocking || needs_order {
                flight.drain()?;
            }
        }
        Ok(())
    }

    /// Calls `run` with a get if `is_get`; else with a put, or with an accumulate of that `scale`.
    fn with_operation<R>(
        &self,
        (is_get, scale, is_blocking): (bool, Option<&[u8]>, bool),
        run: impl FnOnce(Operation) -> PyResult<R>,
    ) -> PyResult<R> {
        wait::check_allowed()?;
        if !is_blocking {
            in_flight::release_abandoned();
        }
        let update = scale.map(|scale| self.update(scale)).transpose()?;
        let write = update.as_ref().map_or(Action::Put, Action::Accumulate);
        let action = if is_get { Action::Get } else { write };
        run(Operation {
            action,
            is_blocking,
        })
    }

    fn update(&self, scale: &[u8]) -> PyResult<Update> {
        use crate::element::{number, with_type};
        with_type!(self.storage.get().element, T in any => number::<T>(scale).map(Update::add))
    }
}

/// The transfer between elements of `bytes` at `remote`, and a buffer with these byte `strides`.
#[inline]
fn plan(operation: Operation, remote: &Layout, strides: &[isize], bytes: usize) -> Result<Plan> {
    let levels = (0..strides.len()).rev().map(|level| {
        let far = remote.strides()[level] * bytes as isize;
        let (src_stride, dst_stride) = operation.orient(strides[level], far);
        Level {
            count: remote.shape()[level],
            src_stride,
            dst_stride,
        }
    });
    Ok(Plan::new(bytes, levels)?)
}

#[pymethods]
impl View {
    #[new]
    fn new(storage: Py<Storage>, axes: Option<Vec<usize>>) -> PyResult<Self> {
        let stored = Axes::from_slice(storage.get().read()?.untyped().shape());
        let axes: Axes<usize> = axes.map_or_else(|| (0..stored.len()).collect(), Into::into);
        if axes.len() != stored.len() || !(0..stored.len()).all(|axis| axes.contains(&axis)) {
            return Err(PyValueError::new_err("axes don't match array"));
        }
        Ok(Self {
            shape: axes.iter().map(|&axis| stored[axis]).collect(),
            storage,
            axes,
        })
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn _axes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.axes)
    }

    fn __getitem__<'py>(
        this: &Bound<'py, Self>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, view, mut selection) = (this.py(), this.get(), Selection::default());
        if selection.parse(key, &view.shape).is_some() {
            let values =
                buffer::empty(view.storage.get().dtype.bind(py), &selection.shape)?.into_any();
            if view
                .move_patch(Operation::GET, &selection, &values)?
                .is_some()
            {
                return match selection.is_scalar {
                    true => values.get_item(()),
                    false => Ok(values),
                };
            }
        }
        this.call_method1(intern!(py, "get"), (key,))
    }

    fn __setitem__(this: &Bound<Self>, key: &Bound<PyAny>, values: &Bound<PyAny>) -> PyResult<()> {
        let (view, mut selection) = (this.get(), Selection::default());
        if selection.parse(key, &view.shape).is_none()
            || view
                .move_patch(Operation::PUT, &selection, values)?
                .is_none()
        {
            this.call_method1(intern!(this.py(), "put"), (key, values))?;
        }
        Ok(())
    }

    /// An array that can hold the patch `key`, if that is a basic index and gives no scalar.
    fn _empty<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyUntypedArray>>> {
        let (dtype, mut selection) = (
            self.storage.get().dtype.bind(key.py()),
            Selection::default(),
        );
        let is_array = selection.parse(key, &self.shape).is_some() && !selection.is_scalar;
        is_array
            .then(|| buffer::empty(dtype, &selection.shape))
            .transpose()
    }

    /// Moves the patch `key`. It does nothing and returns `None`, unless that is a basic index and
    /// `values` can be used as it is.
    fn _move_patch(
        &self,
        operation: (bool, Option<Vec<u8>>, bool),
        key: &Bound<PyAny>,
        values: &Bound<PyAny>,
    ) -> PyResult<Option<InFlight>> {
        let mut selection = Selection::default();
        if selection.parse(key, &self.shape).is_none() {
            return Ok(None);
        }
        self.with_operation(
            (operation.0, operation.1.as_deref(), operation.2),
            |operation| self.move_patch(operation, &selection, values),
        )
    }

    /// Moves single elements. `indices` has an array of the shape of `values` for each axis.
    fn _move_elements(
        &self,
        operation: (bool, Option<Vec<u8>>, bool),
        indices: Vec<Bound<PyUntypedArray>>,
        values: &Bound<PyAny>,
    ) -> PyResult<InFlight> {
        self.with_operation(
            (operation.0, operation.1.as_deref(), operation.2),
            |operation| {
                let (py, array) = (values.py(), self.storage.get().read()?);
                let array = array.untyped();
                let suits = |buffer: &Buffer| {
                    let is_list = |list: &Bound<PyUntypedArray>| {
                        list.shape() == &buffer.shape[..]
                            && list.dtype().is_equiv_to(&numpy::dtype::<isize>(py))
                    };
                    indices.len() == self.axes.len() && indices.iter().all(is_list)
                };
                let buffer = (self.usable(array, operation, values).filter(suits))
                    .ok_or_else(|| PyTypeError::new_err("the indices do not suit the values"))?;
                let lists: Vec<_> = indices.iter().map(Buffer::of).collect();
                let (mut flight, lists) = (InFlight::new(values), &lists[..]);
                wait::detached(py, || {
                    self.move_elements((array, &mut flight), operation, lists, &buffer)
                })?;
                Ok(flight)
            },
        )
    }
}
