//! Blocking put, get and accumulate.

use bytemuck::Pod;
use farspan_accumulate::{Element, Integer, Update};

use super::buffer::with_transfer;
use super::{Context, Destination, Remote, Source};
use crate::route::{Action, Mode, Shape, SignalOp};
use crate::{Result, Route, Signal};

#[inline(always)]
pub(super) fn signal_op(word: Remote<u64>, signal: Signal) -> Result<Option<SignalOp>> {
    Ok(Some(SignalOp {
        word: word.single()?,
        op: signal.into(),
    }))
}

impl Context {
    #[inline(always)]
    fn run<T: Pod>(
        &self,
        action: Action,
        remote: Remote<T>,
        mut local: impl Source<T>,
        signal: Option<SignalOp>,
    ) -> Result<()> {
        with_transfer(
            action,
            remote,
            local.lend(),
            signal,
            #[inline(always)]
            |transfer| self.router.run(transfer, Mode::Blocking),
        )
    }

    /// Copies `from` into `to`.
    ///
    /// Not collective. The buffer is reusable on return. The data then arrives without further
    /// calls, and every rank sees it after a [`fence`](Self::fence) or a barrier.
    #[inline(always)]
    pub fn put<T: Pod>(&self, to: Remote<T>, from: impl Source<T>) -> Result<()> {
        self.run(Action::Put, to, from, None)
    }

    /// Copies `from` into `into`. Not collective. The buffer holds the data on return.
    #[inline(always)]
    pub fn get<T: Pod>(&self, from: Remote<T>, into: impl Destination<T>) -> Result<()> {
        self.run(Action::Get, from, into, None)
    }

    /// `to += scale * from`, atomically for each element against other accumulates. Integers wrap.
    ///
    /// Not collective. It completes as [`put`](Self::put) does.
    #[inline(always)]
    pub fn accumulate<T: Element>(
        &self,
        to: Remote<T>,
        scale: T,
        from: impl Source<T>,
    ) -> Result<()> {
        self.run(Action::Accumulate(&Update::add(scale)), to, from, None)
    }

    /// `to ^= from`; otherwise as [`accumulate`](Self::accumulate).
    #[inline(always)]
    pub fn accumulate_xor<T: Integer>(&self, to: Remote<T>, from: impl Source<T>) -> Result<()> {
        self.run(Action::Accumulate(&Update::xor::<T>()), to, from, None)
    }

    /// Stores one element, untorn if it has at most 8 aligned bytes; otherwise as
    /// [`put`](Self::put).
    #[inline(always)]
    pub fn put_value<T: Pod>(&self, to: Remote<T>, value: T) -> Result<()> {
        self.put(to, &[value])
    }

    /// Reads one element, untorn if it has at most 8 aligned bytes. Not collective.
    #[inline(always)]
    pub fn get_value<T: Pod>(&self, from: Remote<T>) -> Result<T> {
        let mut value = [T::zeroed()];
        self.get(from, &mut value).map(|()| value[0])
    }

    /// A [`put`](Self::put), then an atomic change of `word` on the same rank, even if the payload
    /// is empty. Whoever sees the signal sees the payload.
    ///
    /// Not collective. The buffer is reusable on return, and both arrive without further calls.
    #[inline(always)]
    pub fn put_signal<T: Pod>(
        &self,
        to: Remote<T>,
        from: impl Source<T>,
        word: Remote<u64>,
        signal: Signal,
    ) -> Result<()> {
        self.run(Action::Put, to, from, signal_op(word, signal)?)
    }

    /// An [`accumulate`](Self::accumulate) with a signal, as in [`put_signal`](Self::put_signal).
    #[inline(always)]
    pub fn accumulate_signal<T: Element>(
        &self,
        to: Remote<T>,
        scale: T,
        from: impl Source<T>,
        word: Remote<u64>,
        signal: Signal,
    ) -> Result<()> {
        self.run(
            Action::Accumulate(&Update::add(scale)),
            to,
            from,
            signal_op(word, signal)?,
        )
    }

    /// The route and the normalized shape that an operation would have. Local: nothing moves.
    pub fn explain<T: Element>(
        &self,
        operation: Operation,
        remote: Remote<T>,
        mut local: impl Source<T>,
    ) -> Result<Explanation> {
        let update = Update::add(T::ONE);
        let action = match operation {
            Operation::Put => Action::Put,
            Operation::Get => Action::Get,
            Operation::Accumulate => Action::Accumulate(&update),
        };
        let local = local.lend().for_explaining();
        with_transfer(action, remote, local, None, |transfer| {
            let counts = match transfer.shape() {
                Shape::Contiguous(_) => Vec::new(),
                Shape::Strided(plan) => plan
                    .levels()
                    .iter()
                    .rev()
                    .map(|level| level.count)
                    .collect(),
                Shape::Vector(vector) => vec![vector.count()],
            };
            Ok(Explanation {
                route: self.router.route(&transfer, Mode::Blocking),
                row_bytes: transfer.shape().row_bytes(),
                counts,
            })
        })
    }
}

/// A kind of transfer, for [`Context::explain`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// [`Context::put`]
    Put,
    /// [`Context::get`]
    Get,
    /// [`Context::accumulate`]
    Accumulate,
}

/// How a transfer would be carried out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// The route.
    pub route: Route,
    /// The bytes that are contiguous on both sides.
    pub row_bytes: usize,
    /// How often each remaining level repeats, outermost first. Empty for a single row.
    pub counts: Vec<usize>,
}
