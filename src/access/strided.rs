//! Local buffers that are not slices: the elements between theirs may be somebody else's.

use std::marker::PhantomData;

use farspan_strided::Layout;

use super::buffer::{Lend, Local};
use super::{Destination, Source};
use crate::Result;

/// Borrowed elements at any strides, as the local side of a transfer.
///
/// `Strided<&T>` is a [`Source`], and `Strided<&mut T>` a [`Destination`] too. With the feature
/// `array`, `Strided::from(view)` makes one of any `ndarray` view.
#[derive(Debug)]
pub struct Strided<B> {
    lowest: *mut u8,
    layout: Layout,
    borrow: PhantomData<B>,
}

// SAFETY: it stands for references of the type `B`.
unsafe impl<B: Send> Send for Strided<B> {}
// SAFETY: as above.
unsafe impl<B: Sync> Sync for Strided<B> {}

impl<T, B: std::ops::Deref<Target = T>> Strided<B> {
    /// The elements at `first + i * strides[0] + j * strides[1] + ..`. It fails as
    /// [`Layout::new`] does.
    ///
    /// # Safety
    /// They lie in one allocation, and a reference of the type `B` to each would be sound.
    #[inline]
    pub unsafe fn from_raw_parts(
        first: *const T,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let backwards = shape.iter().zip(strides).filter(|axis| *axis.1 < 0);
        let below = backwards.fold(0, |below: usize, (count, stride)| {
            below.saturating_add(
                count
                    .saturating_sub(1)
                    .saturating_mul(stride.unsigned_abs()),
            )
        });
        Ok(Self {
            lowest: first.wrapping_sub(below).cast_mut().cast(),
            layout: Layout::new(below, shape, strides)?,
            borrow: PhantomData,
        })
    }
}

impl<B> Strided<B> {
    #[inline(always)]
    fn local<T>(&self, is_writable: bool) -> Local<'_, T> {
        Local {
            start: self.lowest.cast(),
            len: self.layout.span().end,
            is_writable,
            selection: (&self.layout).into(),
        }
    }
}

impl<T> Lend<T> for Strided<&T> {
    #[inline(always)]
    fn lend(&mut self) -> Local<'_, T> {
        self.local(false)
    }
}

impl<T> Lend<T> for Strided<&mut T> {
    #[inline(always)]
    fn lend(&mut self) -> Local<'_, T> {
        self.local(true)
    }
}

impl<T> Source<T> for Strided<&T> {}
impl<T> Source<T> for Strided<&mut T> {}
impl<T> Destination<T> for Strided<&mut T> {}

#[cfg(feature = "array")]
macro_rules! from_view {
    ($view:ident, $reference:ty, $pointer:ident) => {
        /// # Panics
        /// If the view has more dimensions than a [`Layout`] can have.
        impl<'a, T, D: ndarray::Dimension> From<ndarray::$view<'a, T, D>> for Strided<$reference> {
            #[allow(unused_mut)]
            fn from(mut view: ndarray::$view<'a, T, D>) -> Self {
                // SAFETY: the view has borrowed these elements in this way.
                unsafe { Self::from_raw_parts(view.$pointer(), view.shape(), view.strides()) }
                    .expect("a view fits a layout")
            }
        }
    };
}

#[cfg(feature = "array")]
from_view!(ArrayView, &'a T, as_ptr);
#[cfg(feature = "array")]
from_view!(ArrayViewMut, &'a mut T, as_mut_ptr);
