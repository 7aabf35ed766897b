//! The memory of NumPy arrays.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use numpy::npyffi::{self, NPY_ARRAY_WRITEABLE, NpyTypes};
use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use smallvec::SmallVec;

pub type Axes<T> = SmallVec<[T; 8]>;

/// Where an array's elements are, for as long as the array lives. The shape and the strides are
/// copies, since another thread may assign new ones.
pub struct Buffer {
    pub first: *mut u8,
    pub shape: Axes<usize>,
    /// In bytes.
    pub strides: Axes<isize>,
    pub is_writable: bool,
}

// SAFETY: NumPy itself lets any thread use an array's memory without the GIL.
unsafe impl Sync for Buffer {}

impl Buffer {
    #[inline]
    pub fn of(array: &Bound<PyUntypedArray>) -> Self {
        // SAFETY: the object is an array, and the GIL is held.
        let fields = unsafe { &(*array.as_array_ptr()).fields };
        Self {
            first: fields.data.cast(),
            shape: Axes::from_slice(array.shape()),
            strides: Axes::from_slice(array.strides()),
            is_writable: fields.flags & NPY_ARRAY_WRITEABLE != 0,
        }
    }

    /// The addresses from its first byte to its last, for elements of `bytes`.
    pub fn addresses(&self, bytes: usize) -> Range<usize> {
        let (mut start, mut end) = (self.first.addr(), self.first.addr() + bytes);
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = len.saturating_sub(1).saturating_mul(stride.unsigned_abs());
            match stride < 0 {
                true => start = start.saturating_sub(reach),
                false => end = end.saturating_add(reach),
            }
        }
        start..end
    }

    /// The address of each element, in row-major order.
    pub fn elements(&self) -> impl Iterator<Item = *mut u8> {
        let (mut index, mut next) = (Axes::from_elem(0, self.shape.len()), self.first);
        (0..self.shape.iter().product()).map(move |_: usize| {
            let element = next;
            for axis in (0..index.len()).rev() {
                index[axis] += 1;
                next = next.wrapping_offset(self.strides[axis]);
                if index[axis] < self.shape[axis] {
                    break;
                }
                let steps = std::mem::take(&mut index[axis]) as isize;
                next = next.wrapping_offset(-steps * self.strides[axis]);
            }
            element
        })
    }
}

/// The bytes of a packed, aligned and writable array.
///
/// # Safety
/// Nothing else in Rust refers to them while the slice lives.
#[expect(
    clippy::mut_from_ref,
    reason = "the memory is NumPy's, not the handle's"
)]
pub unsafe fn packed_bytes<'a>(array: &'a Bound<PyUntypedArray>) -> PyResult<&'a mut [u8]> {
    let buffer = Buffer::of(array);
    let is_plain = !array.dtype().has_object() && array.is_c_contiguous() && array.is_aligned();
    if !is_plain || !buffer.is_writable {
        return Err(PyValueError::new_err(
            "a packed, writable array of numbers is needed",
        ));
    }
    let len = array.len() * array.dtype().itemsize();
    // SAFETY: a contiguous array has this many bytes, and lives as long as its handle.
    Ok(unsafe { std::slice::from_raw_parts_mut(buffer.first, len) })
}

/// A new row-major array, whose elements are not initialized.
#[inline]
pub fn empty<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyUntypedArray>> {
    // SAFETY: given no memory, NumPy allocates its own.
    unsafe { new_array(dtype, shape, null_mut(), 0) }
}

/// A row-major array on memory that is not NumPy's. It and its views keep `owner` alive.
///
/// # Safety
/// The elements at `first` stay readable and writable for as long as `owner` lives.
pub unsafe fn borrowing<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
    first: *mut u8,
    owner: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = dtype.py();
    // SAFETY: the memory is valid until `owner` dies, and the array takes over the reference to it.
    unsafe {
        let array = new_array(dtype, shape, first.cast(), NPY_ARRAY_WRITEABLE)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// # Safety
/// `data` is null, or holds the elements for as long as the array is used.
#[inline]
unsafe fn new_array<'py>(
    dtype: &Bound<'py, PyArrayDescr>,
    shape: &[usize],
    data: *mut c_void,
    flags: c_int,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let py = dtype.py();
    // SAFETY: NumPy takes over the new reference to the dtype, only reads the shape, and checks it.
    // It returns a new array, or null with an exception.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            dtype.clone().into_dtype_ptr(),
            shape.len() as c_int,
            shape.as_ptr().cast_mut().cast(),
            null_mut(),
            data,
            flags,
            null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}
