//! Waiting for, and testing, words in this rank's own memory.

use std::cell::Cell;
use std::time::Instant;

use farspan_accumulate::Integer;

use super::selection::Checked;
use super::{Bytes, Context, Selection, Window};
use crate::observe::Activity;
use crate::progress::Wakeup;
use crate::{Error, Result};

/// How a watched word is compared with a value: `word == value`, and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Compare {
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
}

impl Compare {
    #[inline]
    fn holds<T: Ord>(self, word: T, value: T) -> bool {
        match self {
            Self::Eq => word == value,
            Self::Ne => word != value,
            Self::Gt => word > value,
            Self::Ge => word >= value,
            Self::Lt => word < value,
            Self::Le => word <= value,
        }
    }
}

/// A condition on local words that other ranks change: see [`Context::watch`].
///
/// No method is collective. A caller that sees a signal also sees its payload. Indices count from
/// the first watched word.
#[derive(Clone, Copy, Debug)]
pub struct Watch<'a, T> {
    context: &'a Context,
    words: Bytes<'a>,
    compare: Compare,
    value: T,
    values: Option<&'a [T]>,
    skipped: Option<&'a [bool]>,
}

impl Context {
    /// The condition `word compare value` on a range of this rank's own words.
    pub fn watch<'a, T: Integer>(
        &'a self,
        window: &'a Window<T>,
        words: impl Into<Selection<'a>>,
        compare: Compare,
        value: T,
    ) -> Result<Watch<'a, T>> {
        self.check_job(&window.allocation)?;
        let Checked::Run { start, len } =
            window.at(window.allocation.context.rank(), words)?.elements
        else {
            return Err(Error::invalid(
                "watched words are an index or a range, not a layout or list",
            ));
        };
        let words = window
            .own_bytes()
            .at(start * size_of::<T>(), len * size_of::<T>());
        Ok(Watch::new(self, words.into(), compare, value))
    }

    /// Waits until this rank's word at `index` satisfies `word compare value`, and returns what it
    /// then was. Not collective.
    #[inline]
    pub fn wait_until<T: Integer>(
        &self,
        window: &Window<T>,
        index: usize,
        compare: Compare,
        value: T,
    ) -> Result<T> {
        self.watch(window, index, compare, value)?.wait_for(0)
    }

    /// Waits until `ready`, which reads local memory that other ranks change.
    #[inline]
    pub(crate) fn wait_local(
        &self,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let (runtime, mut outcome) = (self.runtime(), Ok(()));
        runtime.check_running()?;
        // What this rank waits for may be the answer to a write that is still held back.
        self.router.flush()?;
        // Another thread may end the job meanwhile.
        runtime.waiter.until(wakeup, what, || {
            ready() || {
                outcome = runtime.check_running();
                outcome.is_err()
            }
        })?;
        outcome
    }

    /// [`wait_local`](Self::wait_local) for words of the program's.
    #[inline]
    pub(crate) fn wait_for_signal(
        &self,
        what: &dyn Fn() -> String,
        ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let timeline = self
            .runtime()
            .observer
            .as_deref()
            .and_then(|observer| observer.timeline());
        let traced = timeline.map(|timeline| (timeline, Instant::now()));
        let outcome = self.wait_local(Wakeup::Interruptible, what, ready);
        if let Some((timeline, since)) = traced {
            timeline.wait(since, Activity::Signal, "wait for signal", None);
        }
        outcome
    }
}

impl<'a, T: Integer> Watch<'a, T> {
    #[inline]
    pub(crate) fn new(context: &'a Context, words: Bytes<'a>, compare: Compare, value: T) -> Self {
        Self {
            context,
            words,
            compare,
            value,
            values: None,
            skipped: None,
        }
    }

    #[inline]
    fn len(&self) -> usize {
        self.words.len() / size_of::<T>()
    }

    fn one_each<U>(&self, list: &'a [U]) -> Result<Option<&'a [U]>> {
        let (local, remote) = (list.len(), self.len());
        if local == remote {
            Ok(Some(list))
        } else {
            Err(Error::LengthMismatch { local, remote })
        }
    }

    /// Compares each word with a value of its own instead.
    pub fn against(self, values: &'a [T]) -> Result<Self> {
        Ok(Self {
            values: self.one_each(values)?,
            ..self
        })
    }

    /// Leaves out the words whose entry is true.
    pub fn skipping(self, skipped: &'a [bool]) -> Result<Self> {
        Ok(Self {
            skipped: self.one_each(skipped)?,
            ..self
        })
    }

    fn is_watched(&self, index: usize) -> bool {
        self.skipped.is_none_or(|skipped| !skipped[index])
    }

    fn watched(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&index| self.is_watched(index))
    }

    #[inline]
    fn load(&self, index: usize) -> T {
        self.words.load(index * size_of::<T>())
    }

    #[inline]
    fn value(&self, index: usize) -> T {
        self.values.map_or(self.value, |values| values[index])
    }

    fn holds(&self, index: usize) -> bool {
        let holds = self.compare.holds(self.load(index), self.value(index));
        if holds {
            self.tell_checker(index);
        }
        holds
    }

    /// Tells the race checker that the caller acts on the word at `index`.
    #[inline]
    fn tell_checker(&self, index: usize) {
        let address = self.words.as_ptr().addr() + index * size_of::<T>();
        self.context.runtime().saw(address, size_of::<T>());
    }

    #[inline]
    pub(crate) fn wait_for(&self, index: usize) -> Result<T> {
        let what = || {
            let (word, value) = (self.load(index), self.value(index));
            format!(
                "a local word, now {word:?}, to be {:?} {value:?}",
                self.compare
            )
        };
        self.wait_described(index, &what)
    }

    /// `what` completes the sentence "waiting for ...".
    #[inline]
    pub(crate) fn wait_described(&self, index: usize, what: &dyn Fn() -> String) -> Result<T> {
        let (value, mut seen) = (self.value(index), T::default());
        self.context.wait_for_signal(what, || {
            seen = self.load(index);
            self.compare.holds(seen, value)
        })?;
        self.tell_checker(index);
        Ok(seen)
    }

    /// Starts at a random word, so that repeated calls come to every satisfied one.
    fn find_any(&self) -> Option<usize> {
        thread_local!(static STATE: Cell<u64> = const { Cell::new(1) });
        STATE.set(
            STATE
                .get()
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1),
        );
        let start = (STATE.get() >> 32) as usize % self.len().max(1);
        (start..self.len())
            .chain(0..start)
            .find(|&index| self.is_watched(index) && self.holds(index))
    }

    /// Waits until each word has been seen to satisfy the condition.
    pub fn wait_all(&self) -> Result<()> {
        self.watched()
            .try_for_each(|index| self.wait_for(index).map(drop))
    }

    /// Waits until a word satisfies the condition, and returns its index. `None` if no word is
    /// watched. Repeated calls come to every such word.
    pub fn wait_any(&self) -> Result<Option<usize>> {
        let mut found = None;
        if self.watched().next().is_some() {
            let what = || {
                format!(
                    "any of {} local words to be {:?} its value",
                    self.watched().count(),
                    self.compare
                )
            };
            self.context.wait_for_signal(&what, || {
                found = self.find_any();
                found.is_some()
            })?;
        }
        Ok(found)
    }

    /// Waits until a word satisfies the condition, and returns all that do, ascending. Empty if no
    /// word is watched.
    pub fn wait_some(&self) -> Result<Vec<usize>> {
        let found = self.wait_any()?;
        Ok(self
            .watched()
            .filter(|&index| Some(index) == found || self.holds(index))
            .collect())
    }

    /// Whether all watched words satisfy the condition now; true if there are none.
    pub fn test_all(&self) -> Result<bool> {
        self.context.router.flush()?;
        Ok(self.watched().all(|index| self.holds(index)))
    }

    /// A word that satisfies the condition now. Repeated calls come to every such word.
    pub fn test_any(&self) -> Result<Option<usize>> {
        self.context.router.flush()?;
        Ok(self.find_any())
    }

    /// The words that satisfy the condition now, ascending.
    pub fn test_some(&self) -> Result<Vec<usize>> {
        self.context.router.flush()?;
        Ok(self.watched().filter(|&index| self.holds(index)).collect())
    }
}
