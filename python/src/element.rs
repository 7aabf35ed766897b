//! From NumPy's dtypes to the library's element types.

use farspan::raw::ElementType;
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

/// The type that holds elements of `dtype`. Booleans are bytes.
pub fn element_type(dtype: &Bound<PyArrayDescr>) -> PyResult<ElementType> {
    use ElementType::*;
    let is_native = dtype.is_native_byteorder() != Some(false);
    Ok(match (dtype.kind(), dtype.itemsize(), is_native) {
        (b'i', 1, true) => I8,
        (b'i', 2, true) => I16,
        (b'i', 4, true) => I32,
        (b'i', 8, true) => I64,
        (b'u' | b'b', 1, true) => U8,
        (b'u', 2, true) => U16,
        (b'u', 4, true) => U32,
        (b'u', 8, true) => U64,
        (b'f', 2, true) => F16,
        (b'f', 4, true) => F32,
        (b'f', 8, true) => F64,
        (b'c', 8, true) => C32,
        (b'c', 16, true) => C64,
        _ => {
            return Err(PyTypeError::new_err(format!(
                "the dtype {dtype} is not supported: use bool, an integer, float16 to float64, \
                 complex64 or complex128, in this machine's byte order"
            )));
        }
    })
}

/// Evaluates `$body` with `$T` naming the Rust type of `$element`. Each type compiles it once more,
/// so a caller lists the types that it takes, or takes `any` of those of [`element_type`].
macro_rules! with_type {
    ($element:expr, $T:ident in any => $body:expr) => {
        with_type!($element, $T in [I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32,
            U64: u64, F16: farspan::f16, F32: f32, F64: f64, C32: farspan::Complex32,
            C64: farspan::Complex64] => $body)
    };
    ($element:expr, $T:ident in floats => $body:expr) => {
        with_type!($element, $T in [F32: f32, F64: f64, C32: farspan::Complex32,
            C64: farspan::Complex64] => $body)
    };
    ($element:expr, $T:ident in doubles => $body:expr) => {
        with_type!($element, $T in [F64: f64, C64: farspan::Complex64] => $body)
    };
    ($element:expr, $T:ident in [$($variant:ident: $type:ty),*] => $body:expr) => {
        match $element {
            $(farspan::raw::ElementType::$variant => {
                type $T = $type;
                $body
            })*
            other => Err(pyo3::exceptions::PyTypeError::new_err(format!(
                "this operation takes one of {}, but not {other}",
                [$(farspan::raw::ElementType::$variant.to_string()),*].join(", ")
            ))),
        }
    };
}

pub(crate) use with_type;

/// The number whose bytes these are.
pub fn number<T: farspan::Element>(bytes: &[u8]) -> PyResult<T> {
    bytemuck::try_pod_read_unaligned(bytes)
        .map_err(|_| PyTypeError::new_err(format!("{} bytes are no {}", bytes.len(), T::TYPE)))
}
