//! Get, put and accumulate of patches, blocking or not.

use std::mem::MaybeUninit;
use std::ops::Range;

use ndarray::{ArrayView, ArrayViewMut, Dimension, SliceArg, SliceInfoElem};
use smallvec::SmallVec;

use super::mapping::Mapping;
use super::pieces::Pieces;
use super::tiles::Indices;
use super::{GlobalArray, Storage, dimension, slices};
use crate::{Element, Error, Pending, Result, Scope, Strided};

#[derive(Clone, Copy)]
pub(super) enum PatchAction<T> {
    Get,
    Put,
    Accumulate(T),
}

/// The transfers of one patch.
pub(super) type PendingPieces<'scope> = SmallVec<[Pending<'scope, ()>; 4]>;

/// A non-blocking operation on a patch or an index list, and the view that it has borrowed. Dropping it is
/// harmless: the scope completes the operation.
pub struct PendingPatch<'scope, V> {
    pub(super) pending: PendingPieces<'scope>,
    /// Hidden from the compiler's aliasing rules while the route writes through it.
    pub(super) view: MaybeUninit<V>,
}

impl<V> PendingPatch<'_, V> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        // Each is tested, since that also sends one that is waiting to join a burst.
        let test = |all: bool, piece: &Pending<()>| Ok(piece.test()? && all);
        self.pending.iter().try_fold(true, test)
    }

    /// Waits until the view is reusable, which for a get means filled, and hands it back.
    pub fn wait(self) -> Result<V> {
        self.pending.into_iter().try_for_each(Pending::wait)?;
        // SAFETY: it was initialized when the operation started, which is now done with it.
        Ok(unsafe { self.view.assume_init() })
    }
}

/// Leaves out the view, which may be half written.
impl<V> std::fmt::Debug for PendingPatch<'_, V> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PendingPatch({} pieces)", self.pending.len())
    }
}

/// The memory of an `ndarray` view: its first element, its shape and its strides.
type ViewParts<'a, T> = (*const T, &'a [usize], &'a [isize]);

/// The elements of an array that a view is moved to or from.
#[derive(Clone, Copy)]
pub(super) enum Selected<'a> {
    Patch(&'a [SliceInfoElem]),
    /// A range of each axis, which wraps round at its ends.
    Periodic(&'a [Range<isize>]),
    /// Some indices of each axis of a patch, at most one if the axis runs along a diagonal.
    Tile(&'a Mapping, &'a [Indices]),
}

impl<T: Element> Storage<T> {
    /// Moves the `selected` elements, and waits for them unless there is a `scope`.
    ///
    /// # Safety
    /// The view is borrowed, mutably for a get, until the call returns and, with a scope, until the
    /// pieces have been waited for or the scope ends.
    pub(super) unsafe fn transfer<'scope>(
        &self,
        scope: Option<&'scope Scope<'_>>,
        action: PatchAction<T>,
        selected: Selected,
        (first, shape, strides): ViewParts<T>,
    ) -> Result<PendingPieces<'scope>> {
        let (team, mut pieces) = (&self.team, Pieces::new(&self.grid));
        match selected {
            Selected::Patch(patch) => pieces.add_patch(patch, shape, strides)?,
            Selected::Periodic(ranges) => pieces.add_periodic(ranges, shape, strides)?,
            Selected::Tile(mapping, tile) => pieces.add_tile(mapping, tile, strides),
        }
        let _writing = match action {
            PatchAction::Get => None,
            _ => Some(self.loans.start_write()?),
        };
        // The elements of the view that a piece moves, borrowed as the view is.
        macro_rules! local {
            ($piece:ident, $reference:ty) => {{
                let (first, shape) = (first.wrapping_offset($piece.offset), $piece.remote.shape());
                // SAFETY: the pieces were cut to the view's shape and strides, so they are within
                // it and do not overlap.
                unsafe { Strided::<$reference>::from_raw_parts(first, shape, $piece.strides) }?
            }};
        }
        macro_rules! start {
            ($scope:ident) => {{
                let mut pending = PendingPieces::default();
                pieces
                    .for_each(&mut |piece| {
                        let remote = self.window.at(piece.rank, piece.remote)?;
                        pending.push(match action {
                            PatchAction::Get => {
                                $scope.get(remote, local!(piece, &mut T))?.without_buffer()
                            }
                            PatchAction::Put => {
                                $scope.put(remote, local!(piece, &T))?.without_buffer()
                            }
                            PatchAction::Accumulate(scale) => {
                                ($scope.accumulate(remote, scale, local!(piece, &T))?)
                                    .without_buffer()
                            }
                        });
                        Ok(())
                    })
                    .map(|()| pending)
            }};
        }
        match scope {
            Some(scope) => return start!(scope),
            None if !pieces.is_single() => team.scope(|scope| start!(scope).map(drop))?,
            None => pieces.for_each(&mut |piece| {
                let remote = self.window.at(piece.rank, piece.remote)?;
                match action {
                    PatchAction::Get => team.get(remote, local!(piece, &mut T)),
                    PatchAction::Put => team.put(remote, local!(piece, &T)),
                    PatchAction::Accumulate(scale) => {
                        team.accumulate(remote, scale, local!(piece, &T))
                    }
                }
            })?,
        }
        Ok(PendingPieces::default())
    }

    pub(super) fn write<'scope, 'env, E: Dimension>(
        &self,
        scope: Option<&'scope Scope<'env>>,
        scale: Option<T>,
        selected: Selected,
        view: ArrayView<'env, T, E>,
    ) -> Result<PendingPatch<'scope, ArrayView<'env, T, E>>> {
        let action = scale.map_or(PatchAction::Put, PatchAction::Accumulate);
        let parts = (view.as_ptr(), view.shape(), view.strides());
        // SAFETY: the view is only read, and is borrowed for the whole scope.
        let pending = unsafe { self.transfer(scope, action, selected, parts) }?;
        let view = MaybeUninit::new(view);
        Ok(PendingPatch { pending, view })
    }

    /// Fills `view`, and waits for that unless there is a `scope`.
    pub(super) fn read<'scope, 'env, E: Dimension>(
        &self,
        scope: Option<&'scope Scope<'env>>,
        selected: Selected,
        mut view: ArrayViewMut<'env, T, E>,
    ) -> Result<PendingPatch<'scope, ArrayViewMut<'env, T, E>>> {
        let parts = (view.as_mut_ptr().cast_const(), view.shape(), view.strides());
        // SAFETY: the view is borrowed for the whole scope, and only a wait hands it back sooner.
        let pending = unsafe { self.transfer(scope, PatchAction::Get, selected, parts) }?;
        let view = MaybeUninit::new(view);
        Ok(PendingPatch { pending, view })
    }
}

/// A local array for a patch of this shape.
pub(super) fn zeros<T: Element, D: Dimension>(shape: &[usize]) -> Result<ndarray::Array<T, D>> {
    let len = (shape.iter()).fold(1, |len: usize, side| len.saturating_mul(*side));
    let too_large = || {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::OutOfMemory(format!("a patch of shape {shape:?} takes {bytes} bytes"))
    };
    let values = bytemuck::try_zeroed_vec(len).map_err(|()| too_large())?;
    ndarray::Array::from_shape_vec(dimension::<D>(shape), values).map_err(|_| too_large())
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
        let patch = patch.as_ref();
        let mut copy = zeros(&slices::shape(&self.storage.grid, patch)?)?;
        (self.storage).read(None, Selected::Patch(patch), copy.view_mut())?;
        Ok(copy)
    }

    /// Copies `patch` into a view, which holds the data on return.
    pub fn get_into<'a, P: SliceArg<D>>(
        &self,
        patch: P,
        into: impl Into<ArrayViewMut<'a, T, P::OutDim>>,
    ) -> Result<()> {
        let (patch, into) = (patch.as_ref(), into.into());
        self.storage
            .read(None, Selected::Patch(patch), into)
            .map(drop)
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
        let (patch, from) = (Selected::Patch(patch.as_ref()), from.into());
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
        let (patch, from) = (Selected::Patch(patch.as_ref()), from.into());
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
        self.storage
            .read(Some(scope), Selected::Patch(patch.as_ref()), into.into())
    }

    /// Starts a [`put`](Self::put), which completes as the other writes of a [`Scope`] do.
    pub fn start_put<'scope, 'env, P: SliceArg<D>>(
        &self,
        scope: &'scope Scope<'env>,
        patch: P,
        from: impl Into<ArrayView<'env, T, P::OutDim>>,
    ) -> Result<PendingPatch<'scope, ArrayView<'env, T, P::OutDim>>> {
        let (patch, from) = (Selected::Patch(patch.as_ref()), from.into());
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
        let (patch, from) = (Selected::Patch(patch.as_ref()), from.into());
        self.storage.write(Some(scope), Some(scale), patch, from)
    }
}
