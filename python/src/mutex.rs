//! Mutexes whose waits can be given up.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use farspan::Result;
use farspan::raw::{OwnedMutexGuard, lock};
use pyo3::prelude::*;

use crate::deferred::Deferred;
use crate::wait;

/// How often a wait looks for signals.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(10);

#[pyclass(frozen, module = "farspan._core")]
pub struct Mutexes(pub Deferred<Arc<farspan::Mutexes>>);

impl Mutexes {
    /// A place in a mutex's queue cannot be left. So a thread waits in it, and if the caller has
    /// given up by its turn, the guard is dropped, which unlocks.
    fn wait(&self, owner: usize, index: usize, limit: Duration) -> Result<Option<OwnedMutexGuard>> {
        let (mutexes, (sender, granted)) = (Arc::clone(&self.0), mpsc::channel());
        let wait = move || _ = sender.send(OwnedMutexGuard::acquire(mutexes, owner, index, true));
        (std::thread::Builder::new().name("farspan-lock".into())).spawn(wait)?;
        let started = Instant::now();
        while let Some(left) = limit.checked_sub(started.elapsed()) {
            match granted.recv_timeout(left.min(INTERRUPT_INTERVAL)) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) if !wait::is_interrupted() => {}
                Err(_) => break,
            }
        }
        Ok(None)
    }
}

#[pymethods]
impl Mutexes {
    /// `None` if it has not got the mutex within `seconds`.
    fn acquire(
        &self,
        py: Python,
        owner: usize,
        index: usize,
        seconds: f64,
    ) -> PyResult<Option<Guard>> {
        let limit = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        wait::detached(py, || {
            let guard = match OwnedMutexGuard::acquire(Arc::clone(&self.0), owner, index, false)? {
                None if !limit.is_zero() => self.wait(owner, index, limit)?,
                guard => guard,
            };
            Ok(guard.map(|guard| Guard(Deferred::new(Mutex::new(Some(guard))))))
        })
    }
}

/// A held mutex.
#[pyclass(frozen, module = "farspan._core")]
pub struct Guard(Deferred<Mutex<Option<OwnedMutexGuard>>>);

#[pymethods]
impl Guard {
    fn release(&self, py: Python) -> PyResult<()> {
        wait::detached(py, || {
            let guard = lock(&self.0).take();
            guard.map_or(Ok(()), OwnedMutexGuard::unlock)
        })
    }
}
