//! Non-blocking operations that own their buffer, and so need no scope around them.

use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{self, Poll};

use bytemuck::Pod;
use farspan_accumulate::Element;

use super::{Context, Remote, Scope};
use crate::Result;
use crate::route::Tickets;

/// Non-blocking operations, and the buffer that they use. [`Context::start`] makes one.
///
/// It can be stored, returned, sent to another thread, and awaited on any executor. No method is
/// collective. The operations finish whatever the program does meanwhile, and complete as those of
/// a [`Scope`] do. Dropping it waits for them, and forgetting it leaks the buffer.
#[must_use = "dropping it waits for the operations at once"]
pub struct Handle<B> {
    context: Context,
    tickets: Tickets,
    /// `None` once it has been handed back. `MaybeUninit` hides the box from the compiler's aliasing
    /// rules while the operations use its contents.
    buffer: Option<MaybeUninit<Box<B>>>,
}

impl Context {
    /// Lends `buffer` to `operations`, which starts any number of them on it or on parts of it, and
    /// returns without waiting. If `operations` fails, those that it started are waited for.
    ///
    /// ```no_run
    /// # farspan::run(|world| {
    /// let window = world.allocate::<f64>(8)?;
    /// let handle = world.start(vec![0.0; 16], |scope, buffer| {
    ///     let (left, right) = buffer.split_at_mut(8);
    ///     scope.get(window.at(0, ..)?, left)?;
    ///     scope.get(window.at(1, ..)?, right)?;
    ///     Ok(())
    /// })?;
    /// let both: Vec<f64> = handle.wait()?;
    /// # Ok(()) })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    pub fn start<B: 'static>(
        &self,
        buffer: B,
        operations: impl for<'buffer> FnOnce(&Scope<'buffer>, &'buffer mut B) -> Result<()>,
    ) -> Result<Handle<B>> {
        let mut handle = Handle {
            context: self.clone(),
            tickets: Tickets::default(),
            buffer: None,
        };
        let buffer = handle.buffer.insert(MaybeUninit::new(Box::new(buffer)));
        let mut scope = Scope::new(self);
        // SAFETY: the box was initialized just above.
        operations(&scope, unsafe { buffer.assume_init_mut() })?;
        // SAFETY: `operations` works for any lifetime, so it can have lent the scope only what it
        // reached through the buffer, or static data. The handle neither uses nor frees the boxed
        // buffer before the tickets are complete, and no borrow ends if it is forgotten.
        handle.tickets = unsafe { scope.take_tickets() };
        drop(scope);
        Ok(handle)
    }

    /// Starts a [`get`](Self::get) that fills `into`, such as a `Vec`.
    pub fn start_get<T: Pod, B: AsMut<[T]> + 'static>(
        &self,
        from: Remote<T>,
        into: B,
    ) -> Result<Handle<B>> {
        self.start(into, |scope, into| scope.get(from, into).map(drop))
    }

    /// Starts a [`put`](Self::put) of `from`, such as a `Vec` or an `Arc<[T]>`.
    pub fn start_put<T: Pod, B: AsRef<[T]> + 'static>(
        &self,
        to: Remote<T>,
        from: B,
    ) -> Result<Handle<B>> {
        self.start(from, |scope, from| scope.put(to, &*from).map(drop))
    }

    /// Starts an [`accumulate`](Self::accumulate) of `from`.
    pub fn start_accumulate<T: Element, B: AsRef<[T]> + 'static>(
        &self,
        to: Remote<T>,
        scale: T,
        from: B,
    ) -> Result<Handle<B>> {
        self.start(from, |scope, from| {
            scope.accumulate(to, scale, &*from).map(drop)
        })
    }
}

impl<B> Handle<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        self.context.router.test_all(&self.tickets, None)
    }

    /// Waits until the buffer is reusable, which for a get means filled, and hands it back.
    pub fn wait(mut self) -> Result<B> {
        self.finish()
    }

    /// Waits for one of `handles`, removes it, and returns its former index and its buffer. `None`
    /// if there are none.
    pub fn wait_any(handles: &mut Vec<Self>) -> Result<Option<(usize, B)>> {
        let Some(Self { context, .. }) = handles.first() else {
            return Ok(None);
        };
        let index = context.first_complete(handles, Self::test)?;
        Ok(Some((index, handles.remove(index).wait()?)))
    }

    fn finish(&mut self) -> Result<B> {
        let waited = self.context.router.wait_for(&self.tickets);
        let buffer = self.buffer.take().expect("a handle is awaited only once");
        // SAFETY: `start` initialized it, and after a wait no operation uses it, even a failed one.
        let buffer = unsafe { buffer.assume_init() };
        waited.map(|()| *buffer)
    }
}

impl<B> Unpin for Handle<B> {}

impl<B> Future for Handle<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<B>> {
        match (self.context.router).test_all(&self.tickets, Some(task.waker())) {
            Ok(false) => Poll::Pending,
            tested => Poll::Ready(tested.and(self.finish())),
        }
    }
}

impl<B> Drop for Handle<B> {
    fn drop(&mut self) {
        if self.buffer.is_some() {
            // A failed connection is reported again by the next fence.
            let _ = self.finish();
        }
    }
}

/// Leaves out the buffer, which may be half written.
impl<B> std::fmt::Debug for Handle<B> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Handle({})", std::any::type_name::<B>())
    }
}
