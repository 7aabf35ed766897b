//! The local side of a transfer.

use super::Selection;

/// Memory, and the elements of it that take part.
pub struct Local<'a, T> {
    pub(super) start: *mut T,
    pub(super) len: usize,
    pub(super) is_writable: bool,
    pub(super) selection: Selection<'a>,
}

/// Seals the public traits.
pub trait Lend<T> {
    /// The memory stays valid for as long as the borrow that `self` stands for, moved or not.
    fn lend(&mut self) -> Local<'_, T>;
}

/// What a put or accumulate reads: a reference to a slice, array or vector, a [`Part`] of one, or
/// [`Strided`](super::Strided) elements.
pub trait Source<T>: Lend<T> {}

/// What a get fills: a mutable reference to a slice, array or vector, a [`Part`] of one, or
/// [`Strided`](super::Strided) elements.
pub trait Destination<T>: Source<T> {}

impl<T, S: AsRef<[T]> + ?Sized> Lend<T> for &S {
    #[inline(always)]
    fn lend(&mut self) -> Local<'_, T> {
        let slice = S::as_ref(self);
        Local {
            start: slice.as_ptr().cast_mut(),
            is_writable: false,
            len: slice.len(),
            selection: (..).into(),
        }
    }
}

impl<T, S: AsMut<[T]> + ?Sized> Lend<T> for &mut S {
    #[inline(always)]
    fn lend(&mut self) -> Local<'_, T> {
        let slice = S::as_mut(self);
        Local {
            start: slice.as_mut_ptr(),
            is_writable: true,
            len: slice.len(),
            selection: (..).into(),
        }
    }
}

impl<T, S: AsRef<[T]> + ?Sized> Source<T> for &S {}
impl<T, S: AsMut<[T]> + ?Sized> Source<T> for &mut S {}
impl<T, S: AsMut<[T]> + ?Sized> Destination<T> for &mut S {}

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

macro_rules! part_of {
    ($reference:ty, $view:ident) => {
        impl<T, S: $view<[T]> + ?Sized> Lend<T> for Part<'_, $reference> {
            #[inline(always)]
            fn lend(&mut self) -> Local<'_, T> {
                Local {
                    selection: self.selection,
                    ..self.buffer.lend()
                }
            }
        }

        impl<T, S: $view<[T]> + ?Sized> Source<T> for Part<'_, $reference> {}
    };
}

part_of!(&S, AsRef);
part_of!(&mut S, AsMut);
impl<T, S: AsMut<[T]> + ?Sized> Destination<T> for Part<'_, &mut S> {}
