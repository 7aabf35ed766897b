//! The local side of a transfer: the kinds of buffer, and the checked step to a [`Transfer`].

use std::marker::PhantomData;

use bytemuck::Pod;
use farspan_accumulate::Element;
use farspan_strided::{Layout, Places, Plan, Vector};

use super::selection::Checked;
use super::{Bytes, BytesMut, Remote, Selection};
use crate::route::{Action, Shape, SignalOp, Transfer};
use crate::{Error, Result};
#[cfg(feature = "cuda")]
use {super::DeviceSlice, crate::memory::device::Device};

/// `len` elements from `start`, of which those of `selection` are borrowed for `'a`.
pub struct LocalSide<'a, T> {
    start: *mut T,
    len: usize,
    is_writable: bool,
    selection: Selection<'a>,
    /// The GPU that has them, unless they are in host memory.
    #[cfg(feature = "cuda")]
    device: Option<&'static Device>,
}

impl<T> LocalSide<'_, T> {
    #[inline(always)]
    fn whole(start: *const T, len: usize, is_writable: bool) -> Self {
        Self {
            start: start.cast_mut(),
            len,
            is_writable,
            selection: (..).into(),
            #[cfg(feature = "cuda")]
            device: None,
        }
    }

    /// Lets any source stand for the destination of a get that is never submitted.
    pub(super) fn for_explaining(mut self) -> Self {
        self.is_writable = true;
        self
    }
}

/// Seals [`Source`].
pub trait Lend<T> {
    /// The memory stays valid for as long as the borrow that `self` stands for, moved or not.
    fn lend(&mut self) -> LocalSide<'_, T>;
}

/// Seals [`Destination`]: the memory that it lends is borrowed mutably.
pub trait LendMut<T> {}

/// What a put or accumulate reads: a reference to a slice, array or vector, a [`Part`] of one, or
/// [`Strided`] elements.
#[diagnostic::on_unimplemented(note = "pass `&` a slice, array or vector of `{T}`")]
pub trait Source<T>: Lend<T> {}

/// What a get fills: a mutable reference to a slice, array or vector, a [`Part`] of one, or
/// [`Strided`] elements.
#[diagnostic::on_unimplemented(note = "pass `&mut` a slice, array or vector of `{T}`")]
pub trait Destination<T>: Source<T> + LendMut<T> {}

/// The local side of an operation on a stream: a [`DeviceSlice`], or a [`Part`] of one.
#[cfg(feature = "cuda")]
pub trait DeviceLocal<T>: Destination<T> {}

/// Implements the traits for a kind of buffer, and for a [`Part`] of it.
macro_rules! buffer {
    ([$($generics:tt)*] $buffer:ty: $($marker:ident),*; |$this:ident| $side:expr) => {
        buffer!(@alone [$($generics)*] $buffer: $($marker),*; |$this| $side);
        buffer!(@alone [$($generics)*] Part<'_, $buffer>: $($marker),*; |part| LocalSide {
            selection: part.selection,
            ..part.buffer.lend()
        });
    };
    (@alone $generics:tt $buffer:ty: $($marker:ident),*; |$this:ident| $side:expr) => {
        buffer!(@impl $generics Lend, $buffer {
            #[inline(always)]
            fn lend(&mut self) -> LocalSide<'_, T> {
                let $this = self;
                $side
            }
        });
        $(buffer!(@impl $generics $marker, $buffer {});)*
    };
    (@impl [$($generics:tt)*] $name:ident, $buffer:ty { $($body:tt)* }) => {
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> $name<T> for $buffer { $($body)* }
    };
}

buffer!([T, S: AsRef<[T]> + ?Sized] &S: Source; |this| {
    let slice = S::as_ref(this);
    LocalSide::whole(slice.as_ptr(), slice.len(), false)
});
buffer!([T, S: AsMut<[T]> + ?Sized] &mut S: Source, LendMut, Destination; |this| {
    let slice = S::as_mut(this);
    LocalSide::whole(slice.as_mut_ptr(), slice.len(), true)
});
buffer!([T: Element] Bytes<'_>: Source; |this| {
    LocalSide::whole(this.as_ptr().cast(), this.len() / size_of::<T>(), false)
});
buffer!([T: Element] BytesMut<'_>: Source, LendMut, Destination; |this| {
    LocalSide::whole(this.as_ptr().cast(), this.len() / size_of::<T>(), true)
});
#[cfg(feature = "cuda")]
buffer!([T] DeviceSlice<'_, T>: Source, LendMut, Destination, DeviceLocal; |this| LocalSide {
    device: Some(this.device),
    ..LocalSide::whole(std::ptr::without_provenance(this.device_ptr() as usize), this.len(), true)
});
buffer!(@alone [T] Strided<&T>: Source; |this| this.side(false));
buffer!(@alone [T] Strided<&mut T>: Source, LendMut, Destination; |this| this.side(true));

/// Selected elements of a local buffer, for a transfer whose local side is not packed.
///
/// Two strided sides need the same shape, unless one is contiguous. A list goes with a contiguous
/// run, or with a list of equally long blocks.
#[derive(Clone, Copy, Debug)]
pub struct Part<'a, B> {
    buffer: B,
    selection: Selection<'a>,
}

impl<'a, B> Part<'a, B> {
    /// The operation that uses it checks the bounds.
    pub fn new(buffer: B, selection: impl Into<Selection<'a>>) -> Self {
        Self {
            buffer,
            selection: selection.into(),
        }
    }

    /// The whole buffer.
    pub fn into_inner(self) -> B {
        self.buffer
    }
}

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
// SAFETY: it stands for references of the type `B`, and `&Strided` gives no access to them.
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

    #[inline(always)]
    fn side(&self, is_writable: bool) -> LocalSide<'_, T> {
        LocalSide {
            selection: (&self.layout).into(),
            ..LocalSide::whole(self.lowest.cast(), self.layout.span().end, is_writable)
        }
    }
}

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

/// Checks and normalizes the two sides, and hands the transfer to `run`.
#[inline(always)]
pub(super) fn with_transfer<'local, T: Pod, R>(
    action: Action,
    remote: Remote<T>,
    local: LocalSide<'local, T>,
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
    let transfer = unsafe { Transfer::from_raw(action, remote.base(), base, shape, signal) }?;
    // SAFETY: a device slice is aligned, and valid on its GPU.
    #[cfg(feature = "cuda")]
    let transfer = unsafe { transfer.on(local.device) };
    run(transfer)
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
