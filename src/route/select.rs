//! The one place that decides how an operation reaches another node.

use super::{Action, Mode, Route, Shape, Transfer};
use crate::transport::DirectCapabilities;

/// An adapter takes about 150 ns for a request, and the server's copies about 0.15 ns for a byte.
pub(super) const CROSSOVER_BYTES: usize = 1024;
/// So few requests take less time than a server needs to notice one.
const FEW_ROWS: usize = 8;
/// Up to here an aligned put or get must not tear.
const WORD_BYTES: usize = size_of::<u64>();
/// Up to here the server's copies cost less than the round trip between a direct put and its signal.
const SIGNALLED_BYTES: usize = 32 << 10;
/// A longer non-blocking transfer is bulk.
const SMALL_BYTES: usize = 32 << 10;
/// A bulk write waits for a round trip, so a blocking transfer is bulk only where that cost is
/// slight. It holds others up less, too: a thread has just one under way.
const SMALL_BLOCKING_BYTES: usize = 256 << 10;

pub(super) const LANES: usize = 4;

/// One of the queues from this process to a node. Each has a connection of its own, so that a small
/// operation never waits behind a bulk transfer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Small,
    Bulk,
    DirectSmall,
    DirectBulk,
}

impl Lane {
    pub(super) const ALL: [Self; LANES] =
        [Self::Small, Self::Bulk, Self::DirectSmall, Self::DirectBulk];

    pub(super) fn is_direct(self) -> bool {
        matches!(self, Self::DirectSmall | Self::DirectBulk)
    }

    pub(super) fn is_bulk(self) -> bool {
        matches!(self, Self::Bulk | Self::DirectBulk)
    }

    pub(super) fn route(self) -> Route {
        if self.is_direct() {
            Route::Rdma
        } else {
            Route::Server
        }
    }
}

pub(super) struct Selector {
    /// `None` if the job has no direct route.
    pub(super) direct: Option<DirectCapabilities>,
    pub(super) crossover: usize,
}

impl Selector {
    #[inline(always)]
    pub(super) fn select(&self, transfer: &Transfer, mode: Mode) -> Lane {
        let bytes = transfer.shape.bytes();
        let is_bulk = match mode {
            // The library's own messages rely on the order of one lane.
            Mode::Internal => return Lane::Small,
            Mode::Blocking => bytes > SMALL_BLOCKING_BYTES,
            Mode::NonBlocking | Mode::Aggregate => bytes > SMALL_BYTES,
        };
        match (self.goes_directly(transfer, mode), is_bulk) {
            (false, false) => Lane::Small,
            (false, true) => Lane::Bulk,
            (true, false) => Lane::DirectSmall,
            (true, true) => Lane::DirectBulk,
        }
    }

    fn goes_directly(&self, transfer: &Transfer, mode: Mode) -> bool {
        let Some(direct) = self.direct else {
            return false;
        };
        let (bytes, row_bytes) = (transfer.shape.bytes(), transfer.shape.row_bytes());
        // An aggregate's small operations add up to many short rows.
        let has_few_rows = mode != Mode::Aggregate && bytes <= FEW_ROWS * row_bytes;
        (row_bytes >= self.crossover || has_few_rows)
            && bytes > transfer.signal.map_or(0, |_| SIGNALLED_BYTES)
            && (bytes > WORD_BYTES || direct.keeps_words_whole)
            && !matches!(transfer.action, Action::Accumulate(_))
            && transfer.remote.target.best_route == Route::Rdma
            && !transfer.is_from_device()
            && (direct.places_in_order || !may_write_twice(transfer.shape))
    }

    /// Whether an operation in `lane` is sure to take effect after earlier writes in it.
    pub(super) fn follows_writes(&self, lane: Lane, is_read: bool) -> bool {
        let direct = self.direct.filter(|_| lane.is_direct());
        direct.is_none_or(|direct| match is_read {
            true => direct.orders_read_after_write,
            false => direct.places_in_order,
        })
    }
}

/// Where rows overlap the last must win.
fn may_write_twice(shape: Shape) -> bool {
    match shape {
        Shape::Contiguous(_) => false,
        Shape::Strided(plan) => !plan.dst_is_disjoint(),
        Shape::Vector(vector) => (1..vector.count()).any(|piece| {
            let step = vector
                .dst_offset(piece)
                .wrapping_sub(vector.dst_offset(piece - 1));
            (step as isize) < vector.piece_bytes() as isize
        }),
    }
}
