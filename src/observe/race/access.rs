//! One operation's use of its target's memory.

use std::fmt;

use bytemuck::{Pod, Zeroable, cast};

use super::byte_set::ByteSet;
use super::clock::Series;
use super::site::Site;
use crate::observe::message::{Reader, Writer};

/// What an access does to its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Effect(u32);

impl Effect {
    pub(crate) const PUT: Self = Self(0);
    pub(crate) const GET: Self = Self(1);
    /// An atomic that changes nothing.
    pub(crate) const FETCH: Self = Self(2);
    pub(crate) const ATOMIC: Self = Self(3);
    const ACCUMULATES: u32 = 4;

    /// `code` stands for the element type and the operator.
    pub(crate) fn accumulate(code: u8) -> Self {
        Self(Self::ACCUMULATES + u32::from(code))
    }

    pub(crate) fn name(self) -> &'static str {
        ["put", "get", "atomic fetch", "atomic", "accumulate"]
            [self.0.min(Self::ACCUMULATES) as usize]
    }

    /// Whether the outcome depends on the order, in a way that the library does not define.
    #[inline]
    pub(super) fn conflicts_with(self, other: Self) -> bool {
        match (self.min(other), self.max(other)) {
            (Self::PUT, _) => true,
            (Self::GET, Self::FETCH) | (Self::FETCH, Self::ATOMIC) => false,
            (one, other) => one != other,
        }
    }
}

/// How an operation's completion can become known without a fence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Only through a later signal or read.
    Write,
    /// A write that tells its target that it has arrived.
    Signal,
    /// Its answer shows that it has taken effect.
    Read,
}

/// The series of one context and target: one for each role, blocking and non-blocking.
pub(super) const CLASSES: u32 = 6;

impl Role {
    pub(super) fn class(self, blocking: bool) -> u32 {
        2 * self as u32 + u32::from(blocking)
    }
}

pub(super) fn is_blocking(class: u32) -> bool {
    class % 2 == 1
}

/// Whether the operations of `earlier` take effect before any later one of `later`, whatever the
/// clocks say: a context keeps its order on one target, once a call has returned.
#[inline]
pub(super) fn is_in_program_order(earlier: Series, later: Series) -> bool {
    earlier.shares_context_with(later) && is_blocking(earlier.class())
}

#[derive(Clone)]
pub(super) struct RemoteAccess {
    pub(super) series: Series,
    /// Each rank numbers its operations from 1.
    pub(super) number: u64,
    pub(super) effect: Effect,
    pub(super) site: Site,
    pub(super) allocation: u64,
    pub(super) region: ByteSet,
}

impl RemoteAccess {
    #[inline(always)]
    pub(super) fn write(&self, to: &mut Writer) {
        let (series, rest) = (cast(self.series), cast([self.effect.0, self.site]));
        to.put([series, self.number, self.allocation, rest]);
        self.region.write(to);
    }

    #[inline(always)]
    pub(super) fn read(from: &mut Reader) -> Option<Self> {
        let [series, number, allocation, rest]: [u64; 4] = from.take()?;
        let (series, [effect, site]) = (cast(series), cast(rest));
        let region = ByteSet::read(from)?;
        Some(Self {
            series,
            number,
            effect: Effect(effect),
            site,
            allocation,
            region,
        })
    }

    /// As in "rank 1's non-blocking put".
    pub(super) fn title(&self) -> String {
        let manner = if is_blocking(self.series.class()) {
            ""
        } else {
            "non-blocking "
        };
        format!(
            "rank {}'s {manner}{}",
            self.series.origin(),
            self.effect.name()
        )
    }
}

impl fmt::Display for RemoteAccess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: {}; its operation {}",
            self.title(),
            self.region,
            self.number
        )?;
        match self.series.context() {
            0 => Ok(()),
            context => write!(f, ", on context {context}"),
        }
    }
}
