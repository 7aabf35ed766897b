//! Transfers that are under way, and the arrays that they keep alive.

use std::collections::VecDeque;
use std::sync::Mutex;

use farspan::raw::{self, Mode, Request, Transfer, lock};
use farspan::{Context, Result};
use pyo3::prelude::*;

use crate::error::exception;
use crate::wait;

/// Those that nothing in Python refers to any more, oldest first.
static ABANDONED: Mutex<VecDeque<InFlight>> = Mutex::new(VecDeque::new());

/// The transfers of one operation. Dropping it never waits: the buffer then stays alive until a
/// later call finds them complete.
#[pyclass(frozen, module = "farspan._core")]
pub struct InFlight {
    requests: Vec<Request<()>>,
    /// `None` only in one that has been emptied.
    buffer: Option<Py<PyAny>>,
}

impl InFlight {
    #[inline]
    pub fn new(buffer: &Bound<PyAny>) -> Self {
        Self {
            requests: Vec::new(),
            buffer: Some(buffer.clone().unbind()),
        }
    }

    /// Starts a transfer whose local side is in the buffer.
    #[inline]
    pub fn submit(
        &mut self,
        context: &Context,
        transfer: Transfer<'_, 'static>,
        mode: Mode,
    ) -> Result<()> {
        if mode == Mode::Blocking {
            return raw::submit(context, transfer, mode).map(drop);
        }
        (self.requests).push(Request::submit(context, transfer, (), mode)?);
        Ok(())
    }

    /// Waits for all the transfers so far, and forgets them.
    #[inline]
    pub fn drain(&mut self) -> Result<()> {
        if !self.requests.is_empty() {
            self.complete()?;
            self.requests.clear();
        }
        Ok(())
    }

    fn complete(&self) -> Result<()> {
        // Testing sends what is held back, so that the nodes work at the same time.
        match self.test()? {
            true => Ok(()),
            false => self.requests.iter().try_for_each(Request::wait),
        }
    }

    fn test(&self) -> Result<bool> {
        (self.requests.iter()).try_fold(true, |all, request| Ok(request.test()? && all))
    }

    /// Whether no transfer uses the buffer any more, which is also true of one that has failed.
    fn is_over(&self) -> bool {
        (self.requests.iter()).all(|request| request.test().unwrap_or(true))
    }
}

#[pymethods]
impl InFlight {
    fn done(&self) -> PyResult<bool> {
        wait::check_allowed()?;
        self.test().map_err(exception)
    }

    fn wait(&self, py: Python) -> PyResult<()> {
        wait::detached(py, || self.complete())
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        if self.requests.is_empty() || wait::is_allowed() && self.is_over() {
            return;
        }
        let abandoned = Self {
            requests: std::mem::take(&mut self.requests),
            buffer: self.buffer.take(),
        };
        match wait::is_forked() {
            true => std::mem::forget(abandoned),
            false => lock(&ABANDONED).push_back(abandoned),
        }
    }
}

/// Lets go of the buffers of the oldest abandoned transfers, as far as those are over.
pub fn release_abandoned() {
    // Dropping a buffer can run any Python code, so the lock is not held meanwhile.
    let next = || lock(&ABANDONED).pop_front_if(|oldest| oldest.is_over());
    std::iter::from_fn(next).for_each(drop);
}
