//! Blocking put, get and accumulate, and the step from typed sides to a transfer.

use farspan_accumulate::{Element, Integer, Update};
use farspan_strided::{Places, Plan, Vector};

use super::buffer::Local;
use super::selection::Checked;
use super::{Context, Destination, Remote, Source};
use crate::route::{Action, Mode, Shape, SignalOp, Transfer};
use crate::{Error, Result, Route, Signal};

/// Checks and normalizes the two sides, and hands the transfer to `run`.
#[inline(always)]
pub(super) fn with_transfer<'local, T: Element, R>(
    action: Action,
    remote: Remote<T>,
    local: Local<'local, T>,
    signal: Option<SignalOp>,
    run: impl FnOnce(Transfer<'_, 'local>) -> Result<R>,
) -> Result<R> {
    let selected = local.selection.check(local.len, Error::Layout)?;
    if selected.len() != remote.len() {
        return Err(Error::LengthMismatch {
            local: selected.len(),
            remote: remote.len(),
        });
    }
    let (src, dst) = if matches!(action, Action::Get) {
        (remote.elements, selected)
    } else {
        (selected, remote.elements)
    };
    let (plan, vector);
    let shape = match (src, dst) {
        (Checked::Run { len, .. }, Checked::Run { .. }) => Shape::Contiguous(len * size_of::<T>()),
        (Checked::Listed(_), _) | (_, Checked::Listed(_)) => {
            vector = list::<T>(src, dst)?;
            Shape::Vector(&vector)
        }
        _ => {
            plan = match (src, dst) {
                (Checked::Strided(src), Checked::Strided(dst)) => {
                    Plan::between(src, dst, size_of::<T>())?
                }
                (Checked::Strided(src), _) => Plan::gathering(src, size_of::<T>())?,
                (_, Checked::Strided(dst)) => Plan::scattering(dst, size_of::<T>())?,
                _ => unreachable!("one side is strided"),
            };
            Shape::of(&plan)
        }
    };
    assert!(local.is_writable || !matches!(action, Action::Get));
    let base = local.start.wrapping_add(selected.base()).cast();
    // SAFETY: the shape's local side is the selection, which was checked against the memory that
    // `local` borrows. For a get that borrow is mutable.
    run(unsafe { Transfer::from_raw(action, remote.base(), base, shape, signal) }?)
}

fn list<'a, T>(src: Checked<'a>, dst: Checked<'a>) -> Result<Vector<'a>> {
    let (blocks, src, dst) = match (src, dst) {
        (Checked::Listed(src), Checked::Run { .. }) => (src, src.places::<T>(), Places::Packed),
        (Checked::Run { .. }, Checked::Listed(dst)) => (dst, Places::Packed, dst.places::<T>()),
        (Checked::Listed(src), Checked::Listed(dst)) if src.len == dst.len => {
            (src, src.places::<T>(), dst.places::<T>())
        }
        (Checked::Listed(src), Checked::Listed(dst)) => {
            return Err(Error::invalid(format!(
                "the source has blocks of {} elements, but the destination of {}",
                src.len, dst.len
            )));
        }
        _ => {
            return Err(Error::invalid(
                "an address list goes with a range or a list, not a layout",
            ));
        }
    };
    Ok(Vector::new(
        blocks.len.saturating_mul(size_of::<T>()),
        blocks.starts.len(),
        src,
        dst,
    )?)
}

#[inline(always)]
pub(super) fn signal_op(word: Remote<u64>, signal: Signal) -> Result<Option<SignalOp>> {
    Ok(Some(SignalOp {
        word: word.single()?,
        op: signal.into(),
    }))
}

impl Context {
    #[inline(always)]
    fn run<T: Element>(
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
    pub fn put<T: Element>(&self, to: Remote<T>, from: impl Source<T>) -> Result<()> {
        self.run(Action::Put, to, from, None)
    }

    /// Copies `from` into `into`. Not collective. The buffer holds the data on return.
    #[inline(always)]
    pub fn get<T: Element>(&self, from: Remote<T>, into: impl Destination<T>) -> Result<()> {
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
    pub fn put_value<T: Element>(&self, to: Remote<T>, value: T) -> Result<()> {
        self.put(to, &[value])
    }

    /// Reads one element, untorn if it has at most 8 aligned bytes. Not collective.
    #[inline(always)]
    pub fn get_value<T: Element>(&self, from: Remote<T>) -> Result<T> {
        let mut value = [T::default()];
        self.get(from, &mut value).map(|()| value[0])
    }

    /// A [`put`](Self::put), then an atomic change of `word` on the same rank, even if the payload
    /// is empty. Whoever sees the signal sees the payload.
    ///
    /// Not collective. The buffer is reusable on return, and both arrive without further calls.
    #[inline(always)]
    pub fn put_signal<T: Element>(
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
        // Any source can be asked about as the destination of a get, since nothing is submitted.
        let local = Local {
            is_writable: true,
            ..local.lend()
        };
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
