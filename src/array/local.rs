//! A rank's own elements, without a copy.

use std::marker::PhantomData;
use std::ops::Range;

use ndarray::{
    ArrayView, ArrayViewMut, Dimension, RawArrayViewMut, ShapeBuilder, Slice, StrideShape,
};

use super::{GlobalArray, Share, Storage, dimension};
use crate::team::Call;
use crate::{Element, Result};

/// This rank's share of an array, while no rank can reach it: see [`GlobalArray::with_local`].
pub struct Local<'a, T, D> {
    storage: &'a Storage<T>,
    share: Share,
    /// The ghost updates so far.
    round: u64,
    dimension: PhantomData<D>,
}

impl<T: Element, D: Dimension> Local<'_, T, D> {
    /// Which elements of the array these are.
    pub fn share(&self) -> Share {
        self.share.clone()
    }

    /// The owned elements. On a rank that owns nothing it is empty.
    pub fn view(&self) -> ArrayView<'_, T, D> {
        // SAFETY: other ranks write only during `update_ghosts`, which borrows `self` mutably.
        unsafe { self.storage.interior(&self.share).deref_into_view() }
    }

    /// The owned elements, to change.
    pub fn view_mut(&mut self) -> ArrayViewMut<'_, T, D> {
        // SAFETY: other ranks never read them, and write only during `update_ghosts`.
        unsafe { self.storage.interior(&self.share).deref_into_view_mut() }
    }

    /// The owned elements, with the ghost cells on both sides of each axis.
    pub fn padded(&self) -> ArrayView<'_, T, D> {
        // SAFETY: other ranks write only during `update_ghosts`, which borrows `self` mutably.
        unsafe { self.storage.padded(&self.share).deref_into_view() }
    }

    /// The owned elements and the ghost cells, to change; for instance, to set boundary values.
    pub fn padded_mut(&mut self) -> ArrayViewMut<'_, T, D> {
        // SAFETY: other ranks never read them, and write only during `update_ghosts`.
        unsafe { self.storage.padded(&self.share).deref_into_view_mut() }
    }

    /// Fills the ghost cells, corners included, with the elements that they mirror. Those outside
    /// the array on an axis that is not periodic are left alone, and start as zeros.
    ///
    /// Every rank calls it equally often, but waits only for the ranks whose elements it mirrors.
    /// The cells hold their data on return. It is an error if such a rank leaves
    /// [`with_local`](GlobalArray::with_local) instead.
    pub fn update_ghosts(&mut self) -> Result<()> {
        self.round += 1;
        self.storage.update_ghosts(self.round)
    }
}

impl<T, D> std::fmt::Debug for Local<'_, T, D> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Local({:?})", self.share.shape())
    }
}

impl<T: Element> Storage<T> {
    fn padded<D: Dimension>(&self, own: &Share) -> RawArrayViewMut<T, D> {
        let shape: StrideShape<D> = dimension::<D>(&own.padded()).into_shape_with_order().into();
        // SAFETY: the window has this many elements.
        unsafe { RawArrayViewMut::from_shape_ptr(shape, self.window.own_bytes().as_ptr().cast()) }
    }

    fn interior<D: Dimension>(&self, own: &Share) -> RawArrayViewMut<T, D> {
        let mut view = self.padded::<D>(own);
        let inside = |axis: usize| -> Range<usize> {
            own.ghosts[axis]..own.ghosts[axis] + own.shape()[axis]
        };
        view.slice_each_axis_inplace(|axis| Slice::from(inside(axis.axis.index())));
        view
    }

    /// Collective. Runs `body` while every member has borrowed the array mutably, and none has an
    /// operation under way on it. Only methods that take `&mut self` may make that `call`.
    fn exclusively<D, R>(
        &mut self,
        call: Call,
        body: impl FnOnce(&mut Local<T, D>) -> Result<R>,
    ) -> Result<R> {
        let (team, exchange) = (&self.team, self.exchange.as_ref());
        let (outcome, left) = team.exclusively(call, || {
            let outcome = body(&mut Local {
                storage: self,
                share: self.own(),
                round: 0,
                dimension: PhantomData,
            });
            (
                outcome,
                exchange.map_or(Ok(()), |ghosts| ghosts.signal_leaving(team)),
            )
        })?;
        left?;
        exchange.map_or(Ok(()), |ghosts| ghosts.reset(team))?;
        outcome
    }
}

/// # Local access
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// Collective. Lends `body` this rank's own elements and ghost cells, without a copy.
    ///
    /// The members meet before and after `body`, which may be long: it can update the ghost cells,
    /// use other arrays, and call collectives. It sees all earlier operations of all members, and
    /// their later ones see what it wrote. A panic in it ends the job.
    pub fn with_local<R>(&mut self, body: impl FnOnce(&mut Local<T, D>) -> Result<R>) -> Result<R> {
        let call = self.storage.call("with_local");
        self.storage.exclusively(call, body)
    }

    /// Collective. Lends `body` this rank's own elements to read, without a copy.
    ///
    /// The members meet before and after `body`, as in [`with_local`](Self::with_local), but the
    /// array stays shared: `body` may get any patch of it, and use it as an operand. Meanwhile a
    /// put, accumulate, scatter or increment of it, on any thread, is an error.
    pub fn with_local_view<R>(&self, body: impl FnOnce(ArrayView<T, D>) -> Result<R>) -> Result<R> {
        let storage = &self.storage;
        let _loan = storage.loans.start_loan();
        self.team()
            .exclusively(storage.call("with_local_view"), || {
                // SAFETY: only this method makes that call, so every member refuses new writes until
                // all have met again, and their earlier ones completed before the first meeting.
                body(unsafe { storage.interior(&storage.own()).deref_into_view() })
            })?
    }

    /// This rank's own elements, for programs that keep ranks apart themselves. Not collective.
    ///
    /// A view made from it is sound only while no rank writes those elements and, for a mutable
    /// one, none reads them. [`with_local`](Self::with_local) is the safe way.
    pub fn raw_local(&self) -> RawArrayViewMut<T, D> {
        self.storage.interior(&self.storage.own())
    }
}
