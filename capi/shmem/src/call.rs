//! Which routine the program called, and ending the job in its name.

use std::ffi::{CStr, c_int};
use std::fmt::Display;

use farspan::raw::{AtomicKind, ElementType};
use farspan::{Context, Op, Result};

use crate::library::Library;

/// A constant of each entry point. It is `struct call` in entries.c.in.
#[repr(C)]
pub struct Call {
    bytes: u8,
    element: u8,
    pub op: Op,
    pub atomic: AtomicKind,
    name: [u8; 48],
}

impl Call {
    /// What ends a program that has not called `shmem_finalize`.
    pub const AT_EXIT: Self = {
        let mut name = [0; 48];
        name.split_at_mut(4).0.copy_from_slice(b"exit");
        Self {
            bytes: 0,
            element: 0,
            op: Op::Sum,
            atomic: AtomicKind::Fetch,
            name,
        }
    };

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
    pub fn size_of(&self, count: usize) -> usize {
        match count.checked_mul(self.bytes()) {
            Some(bytes) if bytes <= isize::MAX as usize => bytes,
            _ => self.too_many(count),
        }
    }

    #[cold]
    fn too_many(&self, count: usize) -> ! {
        self.fail(format_args!(
            "no memory holds {count} elements of {} bytes ({} as a signed number)",
            self.bytes, count as isize
        ))
    }

    /// The world's number for `pe` of the team of `context`.
    #[inline(always)]
    pub fn world_pe(&self, context: &Context, pe: c_int) -> usize {
        match context.world_rank(pe as usize) {
            Ok(pe) => pe,
            Err(_) => self.no_such_pe(context, pe),
        }
    }

    #[cold]
    pub fn no_such_pe(&self, context: &Context, pe: c_int) -> ! {
        self.fail(format_args!(
            "there is no PE {pe} in a team of {}",
            context.size()
        ))
    }

    #[inline(always)]
    pub fn check<T>(&self, outcome: Result<T>) -> T {
        outcome.unwrap_or_else(|error| self.fail(error))
    }

    /// Prints the routine's name and `cause`, and ends the job.
    #[cold]
    #[inline(never)]
    pub fn fail(&self, cause: impl Display) -> ! {
        if let Some(library) = Library::running() {
            library.world().abort(&format!("{self}: {cause}"));
        }
        self.report(cause);
        std::process::exit(1)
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
