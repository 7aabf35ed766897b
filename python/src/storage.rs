//! A distributed array of any element type: making it, its files, and who owns what.

use std::any::Any;
use std::path::PathBuf;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};

use farspan::array::ndarray::IxDyn;
use farspan::array::untyped::UntypedArray;
use farspan::array::{Distribution, GlobalArray, Order};
use farspan::raw::ElementType;
use farspan::{Element, Result};
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::deferred::Deferred;
use crate::element::{element_type, number, with_type};
use crate::error::{Error, exception};
use crate::team::Team;
use crate::{buffer, wait};

pub type Typed<T> = GlobalArray<T, IxDyn>;

/// A [`Typed`] array.
pub trait AnyArray: Any + Send + Sync {
    fn untyped(&self) -> UntypedArray<'_>;
}

impl<T: Element> AnyArray for Typed<T> {
    fn untyped(&self) -> UntypedArray<'_> {
        // SAFETY: this crate never takes a local view of an array.
        unsafe { UntypedArray::of(self) }
    }
}

impl dyn AnyArray {
    pub fn typed<T: Element>(&self) -> Result<&Typed<T>> {
        (self as &dyn Any)
            .downcast_ref()
            .ok_or_else(other_type::<T>)
    }

    pub fn typed_mut<T: Element>(&mut self) -> Result<&mut Typed<T>> {
        (self as &mut dyn Any)
            .downcast_mut()
            .ok_or_else(other_type::<T>)
    }
}

fn other_type<T: Element>() -> farspan::Error {
    farspan::Error::Invalid(format!("all the arrays must hold {}", T::TYPE))
}

/// The fields of the package's `Distribution`.
#[derive(FromPyObject)]
struct DistributionFields {
    parts: Option<Vec<usize>>,
    lengths: Option<Vec<Vec<usize>>>,
    cyclic: Option<Vec<usize>>,
}

impl From<DistributionFields> for Distribution {
    fn from(fields: DistributionFields) -> Self {
        let listed = fields.lengths.map(Self::irregular);
        let kind = listed
            .or(fields.cyclic.map(Self::cyclic))
            .unwrap_or_default();
        match fields.parts {
            Some(parts) => kind.parts(parts),
            None => kind,
        }
    }
}

/// It owns the rank's block, and is the base of every NumPy view of that.
#[pyclass(frozen, module = "farspan._core")]
pub struct Storage {
    /// Locked for writing during a collective that changes the elements. The array itself is never
    /// replaced.
    array: Deferred<RwLock<Box<dyn AnyArray>>>,
    #[pyo3(get)]
    pub dtype: Py<PyArrayDescr>,
    pub element: ElementType,
    /// Whether all owners share this rank's memory, so that no transfer waits for the network.
    pub is_on_node: bool,
}

impl Storage {
    pub fn new<T: Element>(array: Typed<T>, dtype: Py<PyArrayDescr>) -> Self {
        let untyped = array.untyped();
        let is_mapped =
            |rank| (untyped.allocation.target(rank)).is_ok_and(|to| to.mapped().is_some());
        Self {
            is_on_node: (0..untyped.team.size()).all(is_mapped),
            array: Deferred::new(RwLock::new(Box::new(array))),
            dtype,
            element: T::TYPE,
        }
    }

    /// It does not wait, since the caller may hold the GIL that the writer needs.
    #[inline]
    pub fn read(&self) -> PyResult<RwLockReadGuard<'_, Box<dyn AnyArray>>> {
        wait::check_allowed()?;
        match self.array.try_read() {
            Ok(array) => Ok(array),
            Err(TryLockError::Poisoned(array)) => Ok(array.into_inner()),
            Err(TryLockError::WouldBlock) => Err(Error::new_err(
                "another thread is in a collective that writes this array",
            )),
        }
    }

    /// Waits for other threads' transfers, so the caller must not hold the GIL.
    pub fn write(&self) -> RwLockWriteGuard<'_, Box<dyn AnyArray>> {
        self.array.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Storage {
    #[staticmethod]
    fn zeros(
        team: &Team,
        shape: Vec<usize>,
        dtype: Bound<PyArrayDescr>,
        distribution: DistributionFields,
    ) -> PyResult<Self> {
        let (py, distribution) = (dtype.py(), distribution.into());
        with_type!(element_type(&dtype)?, T in any => {
            let make = || Typed::<T>::distributed(&team.0, &shape[..], &distribution);
            Ok(Self::new(wait::collective(py, make)?, dtype.unbind()))
        })
    }

    #[staticmethod]
    fn load(
        team: &Team,
        path: PathBuf,
        dtype: Bound<PyArrayDescr>,
        distribution: DistributionFields,
    ) -> PyResult<Self> {
        let (py, distribution) = (dtype.py(), distribution.into());
        with_type!(element_type(&dtype)?, T in any => {
            let load = || Typed::<T>::load_npy(&team.0, &path, &distribution);
            Ok(Self::new(wait::collective(py, load)?, dtype.unbind()))
        })
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        let array = &**self.read()?;
        with_type!(self.element, T in any => {
            wait::collective(py, || array.typed::<T>()?.save_npy(&path, Order::C))
        })
    }

    /// The rank's own elements.
    fn local<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyUntypedArray>> {
        let (array, dtype) = (this.get().read()?, this.get().dtype.bind(this.py()));
        let array = array.untyped();
        let share = array.share(array.team.rank()).map_err(exception)?;
        let (first, owner) = (array.allocation.as_ptr(), this.clone().into_any());
        // SAFETY: with no ghost cells, the rank's part is its share. That is mapped and is not
        // reused until this rank drops the array, even after the job has ended.
        unsafe { buffer::borrowing(dtype, share.shape(), first, owner) }
    }

    /// For each axis, the starts and ends of the runs of indices that `rank` owns.
    fn ranges(&self, rank: usize) -> PyResult<Vec<Vec<(usize, usize)>>> {
        let share = self.read()?.untyped().share(rank).map_err(exception)?;
        let ends = |axis| share.ranges(axis).map(|run| (run.start, run.end)).collect();
        Ok((0..share.shape().len()).map(ends).collect())
    }

    fn owner(&self, index: Vec<usize>) -> PyResult<usize> {
        Ok(self.read()?.untyped().locate(&index).map_err(exception)?.0)
    }

    fn fetch_add<'py>(
        &self,
        py: Python<'py>,
        index: Vec<usize>,
        increment: &[u8],
    ) -> PyResult<Bound<'py, PyBytes>> {
        let array = &**self.read()?;
        with_type!(self.element, T in [I32: i32, I64: i64, U32: u32, U64: u64] => {
            let increment = number::<T>(increment)?;
            let before = wait::detached(py, || array.typed()?.read_increment(&index, increment))?;
            Ok(PyBytes::new(py, &before.to_ne_bytes()))
        })
    }

    fn meet(&self, py: Python, name: &str, others: Vec<Bound<Self>>) -> PyResult<()> {
        let others = others.iter().map(|other| other.get().read());
        let (array, others) = (self.read()?, others.collect::<PyResult<Vec<_>>>()?);
        let others: Vec<_> = others.iter().map(|other| other.untyped()).collect();
        let array = array.untyped();
        wait::collective(py, || array.meet(name, &others))
    }
}
