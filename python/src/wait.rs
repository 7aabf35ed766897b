//! Calling the library without the GIL, and running Python's signal handlers while it waits.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::error::{Error, exception};
use crate::{deferred, job};

static IS_FORKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread is running Python code in the middle of a wait.
    static IS_IN_WAIT: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler has raised in the present call.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Says that this process is a forked child of a rank, whose connections it must leave alone.
#[pyfunction]
pub fn note_fork() {
    IS_FORKED.store(true, Relaxed);
}

#[inline]
pub fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// Whether this thread may call the library now.
#[inline]
pub fn is_allowed() -> bool {
    !is_forked() && !IS_IN_WAIT.get()
}

#[inline]
pub fn check_allowed() -> PyResult<()> {
    if is_allowed() {
        return Ok(());
    }
    Err(Error::new_err(if is_forked() {
        "a forked child of a rank cannot use farspan: pass it copies, such as a[...]"
    } else {
        "a signal handler cannot use farspan while farspan waits: set a flag, or raise"
    }))
}

/// Runs the signal handlers, and says whether one has raised. Waits call it every 10 ms.
pub fn is_interrupted() -> bool {
    // SAFETY: `gettid` has no precondition.
    let is_main_thread = unsafe { libc::gettid() } as u32 == std::process::id();
    // Python runs handlers only on its main thread, so the others need not ask for the GIL.
    if !is_main_thread {
        return false;
    }
    IS_IN_WAIT.set(true);
    let handled = Python::try_attach(|py| py.check_signals().and_then(|()| job::progress(py)));
    IS_IN_WAIT.set(false);
    let Some(Err(raised)) = handled else {
        return false;
    };
    INTERRUPTION.set(Some(raised));
    true
}

/// Runs `call` without the GIL. If a signal handler raises meanwhile, that is the outcome.
pub fn detached<R: Send>(
    py: Python,
    call: impl FnOnce() -> farspan::Result<R> + Send,
) -> PyResult<R> {
    check_allowed()?;
    let outcome = py.detach(call);
    match INTERRUPTION.take() {
        Some(raised) => Err(raised),
        None => outcome.map_err(exception),
    }
}

/// [`detached`] for a collective, which first releases what Python has garbage collected.
pub fn collective<R: Send>(
    py: Python,
    call: impl FnOnce() -> farspan::Result<R> + Send,
) -> PyResult<R> {
    detached(py, || {
        deferred::release();
        call()
    })
}
