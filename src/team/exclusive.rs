//! Collective calls on a window, and lending a rank its own part of one.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Pod;

use super::{Call, Collective, Misuse, Team};
use crate::access::Allocation;
use crate::route::Requests;
use crate::{Error, Result, Window};

impl Collective<'_> {
    /// Meets the other members once none of them has an operation under way, on any context.
    pub fn quiesce(&mut self) -> Result<()> {
        self.team.runtime().quiesce_only(Requests::Operations)?;
        self.sync()
    }

    /// [`Team::free`], as a part of this call.
    pub fn free(&mut self, allocation: Allocation) -> Result<()> {
        if let Err(error) = self.quiesce() {
            allocation.abandon();
            return Err(error);
        }
        allocation.free_own()?;
        // Under `ulimit -v`, the program may need the addresses of its neighbours' parts at once.
        let arena = &self.team.runtime().arena;
        if arena.is_limited() {
            self.sync()?;
            arena.unmap_unused();
        }
        Ok(())
    }
}

impl Team {
    pub(crate) fn call_on(&self, name: &str, window: &Allocation) -> Result<Call> {
        if !window.belongs_to(self) {
            return Err(Error::invalid(format!(
                "{name}: the window was allocated by another team"
            )));
        }
        Ok(Call::on(name, window, &[]))
    }

    /// Collective. A [`barrier`](Self::barrier) that completes the operations of every context.
    /// It is a mismatch if members name different windows of this team, so afterwards each knows
    /// that all are at the same point in their use of `window`.
    pub fn barrier_on<T: Pod>(&self, window: &Window<T>) -> Result<()> {
        let call = self.call_on("barrier_on", &window.allocation)?;
        self.begin(call)?.quiesce()
    }

    /// Collective. Frees a window of this team now, after completing all operations on it.
    pub fn free<T: Pod>(&self, window: Window<T>) -> Result<()> {
        self.free_untyped(window.allocation)
    }

    pub(crate) fn free_untyped(&self, allocation: Allocation) -> Result<()> {
        self.begin(self.call_on("free", &allocation)?)?
            .free(allocation)
    }

    /// Collective. Lends `body` this rank's own elements of a window of this team.
    ///
    /// It sees all earlier operations of all members, and their later ones see what it wrote.
    pub fn with_local<T: Pod, R>(
        &self,
        window: &mut Window<T>,
        body: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        let call = self.call_on("with_local", &window.allocation)?;
        let (first, len) = (window.allocation.as_ptr().cast(), window.local_len());
        self.exclusively(call, || {
            // SAFETY: only this method makes that call, so every member has borrowed this very
            // window mutably. None has anything under way, or gets it back before all meet again.
            body(unsafe { std::slice::from_raw_parts_mut(first, len) })
        })
    }

    /// Runs `body` between two meetings of `call`, at which no member has an operation under way.
    /// `body` may call other collectives.
    pub(crate) fn exclusively<R>(&self, call: Call, body: impl FnOnce() -> R) -> Result<R> {
        let met = self.begin(call)?.quiesce();
        if let Err(error) = met {
            // After any other fault, some members may have seen this one arrive, and gone on.
            return match self.shared.failure.get() {
                Some((Misuse::DifferentCalls, _)) => Err(error),
                _ => self.abort(&error.to_string()),
            };
        }
        // Going on without the second meeting would let this rank write what others still borrow.
        let result = catch_unwind(AssertUnwindSafe(body))
            .unwrap_or_else(|_| self.abort(&format!("panicked inside {call}")));
        if let Err(error) = self.begin(call.ending()).and_then(|mut end| end.quiesce()) {
            self.abort(&error.to_string());
        }
        Ok(result)
    }
}
