//! An operation as every route sees it. [`Transfer`] and [`Rmw`] are validated when they are made,
//! so the code that passes them on is safe.

use std::marker::PhantomData;

use bytemuck::Pod;
use farspan_accumulate::Update;
use farspan_strided::{LayoutError, Plan, Reach};

use super::group::Member;
use super::{Route, Shape};
#[cfg(feature = "cuda")]
use crate::memory::device::{Device, driver_may_be_loaded};
use crate::memory::{AtomicKind, AtomicOp, Key, RankBlock, Span};
use crate::{Error, Result};

/// What all parts of a window have in common.
pub(crate) struct WindowInfo {
    /// The address at which this process has mapped the arena of the window's job.
    pub(crate) arena: usize,
    /// The first key in the row of its parts. It is the same on every node.
    pub(crate) id: Key,
    pub(crate) is_on_device: bool,
}

/// One rank's part of an allocation.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub(crate) window: &'a WindowInfo,
    pub(crate) member: &'a Member,
    /// Where it starts in the arena, if it is on this node.
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
    /// [`Route::Shm`] on this node, and [`Route::Rdma`] on another if it is exposed there.
    pub(crate) best_route: Route,
}

impl<'a> Target<'a> {
    /// Its length.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its name on its node.
    #[inline(always)]
    pub(crate) fn key(&self) -> Key {
        self.window.id.in_column(self.member.column())
    }

    #[inline(always)]
    pub(super) fn arena(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.window.arena)
    }

    /// Its owner.
    #[inline(always)]
    pub fn world_rank(&self) -> usize {
        self.member.world_rank as usize
    }

    /// Its owner's block, if it is in this node's host memory.
    #[inline(always)]
    pub(super) fn host_owner(&self) -> Option<&'a RankBlock> {
        let (member, is_on_host) = (self.member, !self.is_on_device());
        // SAFETY: the window keeps its arena mapped, and a local member's column is its local index.
        let block = || unsafe { RankBlock::at(self.arena(), member.column().into()) };
        (self.best_route == Route::Shm && is_on_host).then(block)
    }

    /// The route of an operation that cannot be a transport's own read or write.
    pub(super) fn route_through_cpu(&self) -> Route {
        match self.member.is_local() {
            true => Route::Shm,
            false => Route::Server,
        }
    }

    /// Whether it is in device memory.
    #[inline(always)]
    pub fn is_on_device(&self) -> bool {
        cfg!(feature = "cuda") && self.window.is_on_device
    }

    /// Its first byte, if it is in this node's host memory.
    #[inline(always)]
    pub fn mapped(&self) -> Option<*mut u8> {
        self.host_owner()
            .map(|_| self.arena().wrapping_add(self.offset))
    }

    /// The place `offset` bytes into it. Operations check the bounds.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Place<'a> {
        Place {
            target: self,
            offset,
        }
    }
}

/// A byte in a rank's part of an allocation.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub(crate) target: Target<'a>,
    pub(crate) offset: usize,
}

impl Place<'_> {
    /// Its address, which means nothing unless the target is in this node's host memory.
    #[inline(always)]
    pub(super) fn address(&self) -> *mut u8 {
        self.target
            .arena()
            .wrapping_add(self.target.offset)
            .wrapping_add(self.offset)
    }

    #[inline(always)]
    fn explain(&self, fault: Fault) -> Error {
        fault.into_error(self.target.world_rank(), self.offset)
    }

    #[inline(always)]
    pub(crate) fn check_word(&self, bytes: usize) -> Result<()> {
        check_word(self.offset, bytes, self.target.bytes()).map_err(|fault| self.explain(fault))
    }
}

/// What a transfer does.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    /// Copies from the caller to the target.
    Put,
    /// Copies from the target to the caller.
    Get,
    /// Updates the target from the caller, atomically for each element.
    Accumulate(&'a Update),
}

/// How a signal changes its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Stores the value.
    Set(u64),
    /// Adds the value, wrapping.
    Add(u64),
}

impl From<Signal> for AtomicOp {
    #[inline(always)]
    fn from(signal: Signal) -> Self {
        let (kind, operand) = match signal {
            Signal::Set(value) => (AtomicKind::Swap, value),
            Signal::Add(value) => (AtomicKind::Add, value),
        };
        Self {
            kind,
            wide: true,
            operand,
            expected: 0,
        }
    }
}

/// An atomic that follows a write to the same rank, and is never seen before it.
#[derive(Clone, Copy)]
pub struct SignalOp<'a> {
    /// The word to change.
    pub word: Place<'a>,
    /// The change.
    pub op: AtomicOp,
}

/// When a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Once the local buffer is reusable. A write then arrives without further calls.
    Blocking,
    /// At once. A get or signal is sent now; a small write may wait for company.
    NonBlocking,
    /// At once. Any small operation waits for company, until it is waited for.
    Aggregate,
    /// As `Blocking`, for the library's own messages, which a program's fences need not cover.
    Internal,
}

impl Mode {
    /// Whether a call in this mode is done with the caller's buffer when it returns.
    #[inline(always)]
    pub(super) fn blocks(self) -> bool {
        matches!(self, Self::Blocking | Self::Internal)
    }
}

/// A put, get or accumulate whose two sides are valid.
///
/// It borrows its local side for `'local`. A non-blocking operation outlives its call, so it takes
/// only `'static`, which here means until the operation is complete: see [`Transfer::lend`].
pub struct Transfer<'a, 'local> {
    pub(super) action: Action<'a>,
    /// The base of the shape's remote side.
    pub(super) remote: Place<'a>,
    /// The base of the shape's local side.
    pub(super) local: *mut u8,
    /// The GPU that has the local side, unless that is in host memory.
    #[cfg(feature = "cuda")]
    pub(super) device: Option<&'static Device>,
    /// Which bytes move. Its source is the remote side for a get, else the local side.
    pub(super) shape: Shape<'a>,
    pub(super) signal: Option<SignalOp<'a>>,
    pub(super) borrow: PhantomData<&'local ()>,
}

impl<'a, 'local> Transfer<'a, 'local> {
    /// A put of `from`.
    #[inline(always)]
    pub fn put(
        remote: Place<'a>,
        from: &'local [u8],
        signal: Option<SignalOp<'a>>,
    ) -> Result<Self> {
        let (local, shape) = (from.as_ptr().cast_mut(), Shape::Contiguous(from.len()));
        // SAFETY: the shape covers just the borrowed slice, and a put only reads it.
        unsafe { Self::from_raw(Action::Put, remote, local, shape, signal) }
    }

    /// A get that fills `into`.
    #[inline(always)]
    pub fn get(remote: Place<'a>, into: &'local mut [u8]) -> Result<Self> {
        let shape = Shape::Contiguous(into.len());
        // SAFETY: the shape covers just the slice, which is borrowed mutably.
        unsafe { Self::from_raw(Action::Get, remote, into.as_mut_ptr(), shape, None) }
    }

    /// Any transfer. It fails if the remote side or the signal is out of bounds or misaligned.
    ///
    /// # Safety
    /// The local side of `shape`, based at `local`, is readable for `'local`; for a get it is
    /// writable and not otherwise used. `'static` may stand for "until its ticket is complete".
    #[inline(always)]
    pub unsafe fn from_raw(
        action: Action<'a>,
        remote: Place<'a>,
        local: *mut u8,
        shape: Shape<'a>,
        signal: Option<SignalOp<'a>>,
    ) -> Result<Self> {
        check_shape(action, shape, remote.offset, remote.target.bytes())
            .map_err(|fault| remote.explain(fault))?;
        if let Some(SignalOp { word, op }) = &signal {
            let (payload, flag) = (remote.target, word.target);
            if (payload.arena(), payload.world_rank()) != (flag.arena(), flag.world_rank())
                || matches!(action, Action::Get)
            {
                return Err(misplaced_signal(payload.world_rank(), flag.world_rank()));
            }
            word.check_word(op.bytes())?;
        }
        Ok(Self {
            action,
            remote,
            local,
            #[cfg(feature = "cuda")]
            device: None,
            shape,
            signal,
            borrow: PhantomData,
        })
    }

    /// As [`from_raw`](Self::from_raw), for a C program's pointer, which may be into device memory.
    ///
    /// # Safety
    /// The same, where device memory counts as readable and writable.
    #[inline(always)]
    pub unsafe fn from_any_pointer(
        action: Action<'a>,
        remote: Place<'a>,
        local: *mut u8,
        shape: Shape<'a>,
        signal: Option<SignalOp<'a>>,
    ) -> Result<Self> {
        // SAFETY: the local side is valid, and is marked below if the CPU cannot reach it.
        let transfer = unsafe { Self::from_raw(action, remote, local, shape, signal) }?;
        #[cfg(feature = "cuda")]
        if driver_may_be_loaded() {
            // The copy keeps the original in registers on the other path.
            let device = Self { ..transfer }.find_device()?;
            return Ok(Self { device, ..transfer });
        }
        Ok(transfer)
    }

    /// Says where the local side is.
    ///
    /// # Safety
    /// It is valid on `device`, and aligned for an accumulate, or else it is in host memory.
    #[cfg(feature = "cuda")]
    #[inline(always)]
    pub(crate) unsafe fn on(self, device: Option<&'static Device>) -> Self {
        Self { device, ..self }
    }

    /// Whether its local side is in device memory.
    #[inline(always)]
    pub fn is_from_device(&self) -> bool {
        cfg_select! {
            feature = "cuda" => self.device.is_some(),
            _ => false,
        }
    }

    /// Lends the local side until the transfer is complete, so that it can be non-blocking.
    ///
    /// # Safety
    /// The borrow lasts until its ticket is complete. A put or accumulate of at most 16 bytes of
    /// host memory is copied when it is submitted, and needs the borrow no longer.
    #[inline(always)]
    pub unsafe fn lend(self) -> Transfer<'a, 'static> {
        Transfer {
            action: self.action,
            remote: self.remote,
            local: self.local,
            #[cfg(feature = "cuda")]
            device: self.device,
            shape: self.shape,
            signal: self.signal,
            borrow: PhantomData,
        }
    }

    /// The rows of `plan`, its shape, in the order of the remote side, if that is another and better.
    pub(super) fn in_remote_order(&self, plan: &Plan) -> Option<Plan> {
        match self.action {
            Action::Get => plan.sorted_by(|level| level.src_stride),
            _ => plan.sorted_by(|level| level.dst_stride),
        }
    }

    /// Its local side, if it is a write of consecutive bytes from host memory.
    #[inline(always)]
    pub(super) fn contiguous_source(&self) -> Option<Span<'local>> {
        let Shape::Contiguous(bytes) = self.shape else {
            return None;
        };
        let is_source = !matches!(self.action, Action::Get) && !self.is_from_device();
        // SAFETY: the local side of a transfer is readable for `'local`, and is in host memory.
        is_source.then(|| unsafe { Span::new(self.local, bytes, false) })
    }

    /// Which bytes move.
    pub(crate) fn shape(&self) -> Shape<'a> {
        self.shape
    }
}

/// An atomic read-modify-write of a valid word. It borrows the place for the word's previous value
/// as a [`Transfer`] does its local side.
pub struct Rmw<'a, 'local> {
    pub(super) word: Place<'a>,
    pub(super) op: AtomicOp,
    /// Null unless it fetches.
    pub(super) previous: *mut u8,
    pub(super) borrow: PhantomData<&'local ()>,
}

impl<'a, 'local> Rmw<'a, 'local> {
    /// One that does not fetch. It fails if the word is out of bounds or misaligned.
    #[inline(always)]
    pub fn new(word: Place<'a>, op: AtomicOp) -> Result<Self> {
        word.check_word(op.bytes())?;
        Ok(Self {
            word,
            op,
            previous: std::ptr::null_mut(),
            borrow: PhantomData,
        })
    }

    /// Has the word's previous value stored in `previous`, which must be as wide as the word.
    #[inline(always)]
    pub fn fetching<T: Pod>(mut self, previous: &'local mut T) -> Self {
        assert_eq!(size_of::<T>(), self.op.bytes());
        self.previous = std::ptr::from_mut(previous).cast();
        self
    }

    /// As [`new`](Self::new), and the word's previous value goes to `previous` unless that is null.
    ///
    /// # Safety
    /// `previous` is null, or writable for the word's width and not otherwise used for `'local`.
    /// `'static` may stand for "until its ticket is complete".
    #[inline(always)]
    pub unsafe fn from_raw(word: Place<'a>, op: AtomicOp, previous: *mut u8) -> Result<Self> {
        Self::new(word, op).map(|rmw| Self { previous, ..rmw })
    }

    /// Stores the word's previous value, if it fetches.
    #[inline(always)]
    pub(super) fn deliver(&self, value: u64) {
        if !self.previous.is_null() {
            // SAFETY: `previous` is writable for the word's width unless it is null.
            unsafe { crate::memory::deliver(value, self.previous, self.op.bytes()) };
        }
    }

    /// Lends the place for the previous value until the operation is complete.
    ///
    /// # Safety
    /// The borrow lasts until its ticket is complete.
    #[inline(always)]
    pub unsafe fn lend(self) -> Rmw<'a, 'static> {
        Rmw {
            word: self.word,
            op: self.op,
            previous: self.previous,
            borrow: PhantomData,
        }
    }
}

#[cold]
fn misplaced_signal(payload: usize, signal: usize) -> Error {
    Error::invalid(format!(
        "a signal follows a write to its own rank, but the payload is on rank {payload} and the \
         signal on rank {signal}"
    ))
}

/// What is wrong with the remote side of an operation.
#[derive(Debug)]
pub(super) enum Fault {
    Bounds(LayoutError),
    Alignment(usize),
}

impl Fault {
    #[cold]
    fn into_error(self, rank: usize, offset: usize) -> Error {
        match self {
            Self::Bounds(cause) => Error::OutOfBounds { rank, cause },
            Self::Alignment(alignment) => Error::Misaligned {
                rank,
                offset,
                alignment,
            },
        }
    }
}

/// The one check of a transfer against an allocation of `len` bytes, for origin and server.
#[inline(always)]
pub(super) fn check_shape(
    action: Action,
    shape: Shape,
    offset: usize,
    len: usize,
) -> Result<(), Fault> {
    if shape.bytes() == 0 {
        return Ok(());
    }
    let is_get = matches!(action, Action::Get);
    let within = |above| Reach { below: 0, above }.check(offset, len);
    let inside = match shape {
        Shape::Contiguous(bytes) => within(bytes),
        Shape::Strided(plan) => if is_get {
            plan.src_reach()
        } else {
            plan.dst_reach()
        }
        .check(offset, len),
        Shape::Vector(vector) => within(0).and_then(|()| {
            if is_get {
                vector.check_src(len - offset)
            } else {
                vector.check_dst(len - offset)
            }
            .map(drop)
        }),
    };
    inside.map_err(Fault::Bounds)?;
    let Action::Accumulate(update) = action else {
        return Ok(());
    };
    let (size, alignment) = (update.element().bytes(), update.element().alignment());
    let steps_aligned = match shape {
        Shape::Contiguous(_) => true,
        Shape::Strided(plan) => plan.dst_is_aligned(alignment),
        Shape::Vector(vector) => vector.dst_is_aligned(alignment),
    };
    // Both are powers of two, and a division would cost more than a small accumulate.
    let remainders = offset & (alignment - 1) | shape.row_bytes() & (size - 1);
    if steps_aligned && remainders == 0 {
        Ok(())
    } else {
        Err(Fault::Alignment(alignment))
    }
}

/// The one check of an atomic's word, of 4 or 8 `bytes`.
#[inline(always)]
pub(super) fn check_word(offset: usize, bytes: usize, len: usize) -> Result<(), Fault> {
    Reach {
        below: 0,
        above: bytes,
    }
    .check(offset, len)
    .map_err(Fault::Bounds)?;
    if offset & (bytes - 1) == 0 {
        Ok(())
    } else {
        Err(Fault::Alignment(bytes))
    }
}
