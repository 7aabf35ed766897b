//! Get, put and accumulate of patches, blocking or not.

use ndarray::{ArrayView, ArrayViewMut, Dimension, SliceArg, SliceInfoElem};
use smallvec::SmallVec;

use super::pieces::{Piece, Pieces};
use super::{GlobalArray, Storage, dimension, patch};
use crate::{Element, Error, Pending, Result, Scope, Strided};

#[derive(Clone, Copy)]
pub(super) enum Action<T> {
    Get,
    Put,
    Accumulate(T),
}

/// The transfers of one patch.
#[derive(Debug, Default)]
pub(super) struct Flight<'scope>(SmallVec<[Pending<'scope, ()>; 4]>);

impl Flight<'_> {
    pub(super) fn test(&self) -> Result<bool> {
        // Testing all of them moves all of them along.
        let test = |all: bool, piece: &Pending<()>| Ok(piece.test()? && all);
        self.0.iter().try_fold(true, test)
    }

    pub(super) fn wait(self) -> Result<()> {
        self.0.into_iter().try_for_each(Pending::wait)
    }
}

/// A non-blocking operation on a patch, and the view that it has borrowed. Dropping it is
/// harmless: the scope completes the operation.
pub struct PendingPatch<'scope, V> {
    flight: Flight<'scope>,
    view: V,
}

impl<V> PendingPatch<'_, V> {
    /// Whether [`wait`](Self::wait) would return at once. It also moves the operation along.
    pub fn test(&self) -> Result<bool> {
        self.flight.test()
    }

    /// Waits until the view is reusable, which for a get means filled, and hands it back.
    pub fn wait(self) -> Result<V> {
        self.flight.wait().map(|()| self.view)
    }
}

/// Leaves out the view, which may be half written.
impl<V> std::fmt::Debug for PendingPatch<'_, V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PendingPatch({} pieces)", self.flight.0.len())
    }
}

/// The elements of the buffer at `first` that `piece` moves.
///
/// # Safety
/// As for [`Strided::from_raw_parts`].
#[inline]
unsafe fn local_side<T, B: std::ops::Deref<Target = T>>(
    piece: &Piece,
    first: *const T,
) -> Result<Strided<B>> {
    let first = first.wrapping_offset(piece.offset);
    // SAFETY: the caller's promise.
    unsafe { Strided::from_raw_parts(first, piece.remote.shape(), piece.strides) }
}

impl<T: Element> Storage<T> {
    /// # Safety
    /// The buffer that `pieces` describe starts at `first`, and is borrowed, mutably for a get,
    /// until the flight has been waited for or the scope ends.
    pub(super) unsafe fn start<'scope>(
        &self,
        scope: &'scope Scope<'_>,
        action: Action<T>,
        pieces: &Pieces,
        first: *const T,
    ) -> Result<Flight<'scope>> {
        let mut flight = Flight::default();
        pieces.for_each(&mut |piece| {
            let remote = self.window.at(piece.rank, piece.remote)?;
            // SAFETY: the caller's promise, and pieces do not overlap.
            flight.0.push(unsafe {
                match action {
                    Action::Get => scope
                        .get::<T, Strided<&mut T>>(remote, local_side(&piece, first)?)?
                        .without_buffer(),
                    Action::Put => scope
                        .put::<T, Strided<&T>>(remote, local_side(&piece, first)?)?
                        .without_buffer(),
                    Action::Accumulate(scale) => scope
                        .accumulate::<T, Strided<&T>>(remote, scale, local_side(&piece, first)?)?
                        .without_buffer(),
                }
            });
            Ok(())
        })?;
        Ok(flight)
    }

    /// # Safety
    /// As for `start`, until it returns.
    pub(super) unsafe fn transfer(
        &self,
        action: Action<T>,
        pieces: &Pieces,
        first: *const T,
    ) -> Result<()> {
        let team = &self.team;
        if !pieces.is_single() {
            // SAFETY: the caller's promise; the scope waits.
            return team
                .scope(|scope| unsafe { self.start(scope, action, pieces, first) }.map(drop));
        }
        // A scope would also wait for whatever the program is prefetching.
        pieces.for_each(&mut |piece| {
            let remote = self.window.at(piece.rank, piece.remote)?;
            // SAFETY: the caller's promise.
            unsafe {
                match action {
                    Action::Get => team.get(remote, local_side::<T, &mut T>(&piece, first)?),
                    Action::Put => team.put(remote, local_side::<T, &T>(&piece, first)?),
                    Action::Accumulate(scale) => {
                        team.accumulate(remote, scale, local_side::<T, &T>(&piece, first)?)
                    }
                }
            }
        })
    }

    /// Moves a patch, and waits for it unless there is a `scope`.
    ///
    /// # Safety
    /// The view's elements are borrowed as `start` or `transfer` needs.
    unsafe fn patch<'scope>(
        &self,
        scope: Option<&'scope Scope<'_>>,
        action: Action<T>,
        patch: &[SliceInfoElem],
        (first, shape, strides): (*const T, &[usize], &[isize]),
    ) -> Result<Flight<'scope>> {
        let mut pieces = Pieces::new(&self.grid);
        pieces.add_patch(patch, shape, strides)?;
        // SAFETY: the caller's promise, and the pieces are within the view.
        unsafe {
            match scope {
                Some(scope) => self.start(scope, action, &pieces, first),
                None => self
                    .transfer(action, &pieces, first)
                    .map(|()| Flight::default()),
            }
        }
    }

    fn write<'scope, 'env, E: Dimension>(
        &self,
        scope: Option<&'scope Scope<'env>>,
        scale: Option<T>,
        patch: &[SliceInfoElem],
        view: ArrayView<'env, T, E>,
    ) -> Result<PendingPatch<'scope, ArrayView<'env, T, E>>> {
        let action = scale.map_or(Action::Put, Action::Accumulate);
        let parts = (view.as_ptr(), view.shape(), view.strides());
        // SAFETY: the view is only read, and is borrowed for the whole scope.
        let flight = unsafe { self.patch(scope, action, patch, parts) }?;
        Ok(PendingPatch { flight, view })
    }

    fn read<'scope, 'env, E: Dimension>(
        &self,
        scope: Option<&'scope Scope<'env>>,
        patch: &[SliceInfoElem],
        mut view: ArrayViewMut<'env, T, E>,
    ) -> Result<PendingPatch<'scope, ArrayViewMut<'env, T, E>>> {
        let parts = (view.as_mut_ptr().cast_const(), view.shape(), view.strides());
        // SAFETY: the view is borrowed for the whole scope, and only a wait hands it back sooner.
        let flight = unsafe { self.patch(scope, Action::Get, patch, parts) }?;
        Ok(PendingPatch { flight, view })
    }
}

/// # Patches
///
/// A patch is written with [`s!`](ndarray::s) and means what it does in `ndarray`: it may have
/// steps, count from the end, run backwards, and drop or add axes. A range that leaves the array
/// or ends before it starts is an error. The view has the patch's shape, and any strides.
///
/// None of these methods is collective. A patch of a block distribution takes one strided
/// transfer for each owner, and all of them are in flight together.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// A copy of `patch`.
    pub fn get<P: SliceArg<D>>(&self, patch: P) -> Result<ndarray::Array<T, P::OutDim>> {
        let shape = patch::shape(&self.storage.grid, patch.as_ref())?;
        let len = shape.iter().product();
        let values = bytemuck::try_zeroed_vec(len).map_err(|()| {
            let bytes = len * size_of::<T>();
            Error::OutOfMemory(format!("a patch of shape {shape:?} takes {bytes} bytes"))
        })?;
        let mut copy = ndarray::Array::from_shape_vec(dimension::<P::OutDim>(&shape), values)
            .expect("the length is that of the shape");
        self.get_into(patch, &mut copy).map(|()| copy)
    }

    /// Copies `patch` into a view, which holds the data on return.
    pub fn get_into<'a, P: SliceArg<D>>(
        &self,
        patch: P,
        into: impl Into<ArrayViewMut<'a, T, P::OutDim>>,
    ) -> Result<()> {
        let (patch, into) = (patch.as_ref(), into.into());
        self.storage.read(None, patch, into).map(drop)
    }

    /// Copies a view into `patch`.
    ///
    /// The view is reusable on return. The data then arrives without further calls, and every
    /// rank sees it after a [`fence_all`](crate::Context::fence_all) or a barrier.
    pub fn put<'a, P: SliceArg<D>>(
        &self,
        patch: P,
        from: impl Into<ArrayView<'a, T, P::OutDim>>,
    ) -> Result<()> {
        let (patch, from) = (patch.as_ref(), from.into());
        self.storage.write(None, None, patch, from).map(drop)
    }

    /// `patch += scale * from`, atomically for each element against other accumulates. It
    /// completes as [`put`](Self::put) does.
    pub fn accumulate<'a, P: SliceArg<D>>(
        &self,
        patch: P,
        scale: T,
        from: impl Into<ArrayView<'a, T, P::OutDim>>,
    ) -> Result<()> {
        let (patch, from) = (patch.as_ref(), from.into());
        self.storage.write(None, Some(scale), patch, from).map(drop)
    }

    /// Starts a [`get_into`](Self::get_into) on the context of `scope`. The view holds the data
    /// once the handle has been waited for, or the scope has ended.
    pub fn start_get<'scope, 'env, P: SliceArg<D>>(
        &self,
        scope: &'scope Scope<'env>,
        patch: P,
        into: impl Into<ArrayViewMut<'env, T, P::OutDim>>,
    ) -> Result<PendingPatch<'scope, ArrayViewMut<'env, T, P::OutDim>>> {
        self.storage.read(Some(scope), patch.as_ref(), into.into())
    }

    /// Starts a [`put`](Self::put), which completes as the other writes of a [`Scope`] do.
    pub fn start_put<'scope, 'env, P: SliceArg<D>>(
        &self,
        scope: &'scope Scope<'env>,
        patch: P,
        from: impl Into<ArrayView<'env, T, P::OutDim>>,
    ) -> Result<PendingPatch<'scope, ArrayView<'env, T, P::OutDim>>> {
        let (patch, from) = (patch.as_ref(), from.into());
        self.storage.write(Some(scope), None, patch, from)
    }

    /// Starts an [`accumulate`](Self::accumulate), which completes as the other writes of a
    /// [`Scope`] do.
    pub fn start_accumulate<'scope, 'env, P: SliceArg<D>>(
        &self,
        scope: &'scope Scope<'env>,
        patch: P,
        scale: T,
        from: impl Into<ArrayView<'env, T, P::OutDim>>,
    ) -> Result<PendingPatch<'scope, ArrayView<'env, T, P::OutDim>>> {
        let (patch, from) = (patch.as_ref(), from.into());
        self.storage.write(Some(scope), Some(scale), patch, from)
    }
}
