//! Which routine the program called.

use std::ffi::CStr;
use std::fmt::Display;

use farspan::raw::{AtomicKind, ElementType};
use farspan::{Op, Result};

/// A constant of each routine. It is `struct call` in entries.c.in.
#[repr(C)]
pub struct Call {
    bytes: u8,
    element: u8,
    pub op: Op,
    pub atomic: AtomicKind,
    name: [u8; 48],
}

impl Call {
    /// The size of one element.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes.into()
    }

    /// `None` for `long double` and the sized routines.
    pub fn element(&self) -> Option<ElementType> {
        ElementType::from_code(self.element)
    }

    /// The size of `count` elements.
    #[inline(always)]
    pub fn size_of(&self, count: usize) -> Result<usize> {
        match count.checked_mul(self.bytes()) {
            Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
            _ => Err(invalid!(
                "no memory holds {count} elements of {} bytes ({} as a signed number)",
                self.bytes,
                count as isize
            )),
        }
    }

    /// Prints the routine's name and `cause` in one write, which other PEs cannot cut in two.
    pub fn report(&self, cause: impl Display) {
        let line = format!("farspan: {self}: {cause}\n");
        eprint!("{line}");
    }
}

impl Display for Call {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = CStr::from_bytes_until_nul(&self.name).unwrap_or_default();
        name.to_string_lossy().fmt(formatter)
    }
}
