//! The life of a lane's connection: waiting for a slot, carrying requests, and retiring.
//!
//! A connection retires between two requests. It posts a farewell, and is closed when that has its
//! reply, which proves that all before it has taken effect. So the lane's next connection cannot
//! overtake it. None of this needs another slot or lane, so it never waits in a circle.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::network::Network;
use super::pool::PoolSlot;
use super::request::{Channel, Request};
use super::select::Lane;
use crate::boot::Lease;
use crate::progress::Source;

/// How long a connection that others are waiting for may go on starting requests.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// How long one with a short lease waits for another request. It is a guess at a handshake's time.
const LINGER: Duration = Duration::from_micros(500);

// With a tag of its own, the variant need not be worked out from the niches of its fields.
#[derive(Default)]
#[repr(u8)]
pub(super) enum LaneConnection {
    #[default]
    Closed,
    /// The source has the lane's handler, which the pool wakes.
    Queued(PoolSlot, Source),
    /// The channel only asks the other end to connect, and takes no requests.
    CallingBack(Box<dyn Channel>),
    /// Without a term it is never retired. The channel is dropped first, and then its slot.
    Open(Box<dyn Channel>, Option<Term>),
}

/// Decides when a connection retires.
pub(super) struct Term {
    slot: PoolSlot,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Connecting,
    Connected {
        lease: Lease,
        since: Instant,
        /// The lane's last request when this was last looked at, and since when it has been that.
        last_use: (u64, Instant),
    },
    /// It starts no more requests. The farewell is posted or not.
    Retiring(bool),
}

impl LaneConnection {
    /// Connects, or comes a step nearer to that.
    pub(super) fn open(
        &mut self,
        network: &Arc<Network>,
        node: usize,
        lane: Lane,
    ) -> io::Result<()> {
        let (slot, source) = match std::mem::take(self) {
            Self::Closed => {
                let source = network.new_source(node, lane);
                let slot = network.pool(lane).map(|pool| pool.request(source.waker()));
                (slot, source)
            }
            Self::Queued(slot, source) => (Some(slot), source),
            open => {
                *self = open;
                return Ok(());
            }
        };
        *self = match slot {
            Some(slot) if !slot.is_granted() => Self::Queued(slot, source),
            slot => match network.connect(source, node, lane)? {
                (channel, true) => Self::CallingBack(channel),
                (channel, false) => {
                    let stage = Stage::Connecting;
                    Self::Open(channel, slot.map(|slot| Term { slot, stage }))
                }
            },
        };
        Ok(())
    }

    #[inline]
    pub(super) fn channel(&mut self) -> Option<&mut dyn Channel> {
        match self {
            Self::Closed | Self::Queued(..) => None,
            Self::CallingBack(channel) | Self::Open(channel, _) => Some(&mut **channel),
        }
    }

    /// Its channel, if that may start a request.
    #[inline]
    pub(super) fn accepting(&mut self) -> Option<&mut dyn Channel> {
        match self {
            Self::Open(channel, None) => Some(&mut **channel),
            Self::Open(channel, Some(term)) if !term.is_retiring() => {
                term.slot.note_use();
                Some(&mut **channel)
            }
            _ => None,
        }
    }

    pub(super) fn is_retiring(&self) -> bool {
        matches!(self, Self::Open(_, Some(term)) if term.is_retiring())
    }

    /// Starts to retire if that is due. The lane has posted its requests up to `posted`, and `next`
    /// is the one that it has just offered in vain, if any. Returns whether the link has closed.
    #[inline]
    pub(super) fn retire_if_due(
        &mut self,
        posted: u64,
        next: Option<&Request>,
    ) -> io::Result<bool> {
        let Self::Open(channel, Some(term)) = self else {
            return Ok(false);
        };
        term.advance(&**channel, posted, next.is_some());
        match term.stage {
            Stage::Retiring(false) if next.is_none_or(|next| next.posted.is_none()) => {
                term.stage = Stage::Retiring(channel.post(&mut Request::farewell(posted))?);
                channel.flush(true)?;
            }
            _ => {}
        }
        let is_over = matches!(term.stage, Stage::Retiring(true))
            && channel.completion().unanswered.is_none();
        if is_over {
            channel.retire();
            *self = Self::Closed;
        }
        Ok(is_over)
    }
}

impl Term {
    fn is_retiring(&self) -> bool {
        matches!(self.stage, Stage::Retiring(_))
    }

    fn advance(&mut self, channel: &dyn Channel, posted: u64, has_more: bool) {
        if let Stage::Connecting = self.stage
            && let Some(lease) = channel.lease()
        {
            if lease == Lease::Long {
                self.slot.note_long_lease();
            }
            let since = Instant::now();
            self.stage = Stage::Connected {
                lease,
                since,
                last_use: (posted, since),
            };
        }
        let Stage::Connected {
            lease,
            since,
            last_use,
        } = &mut self.stage
        else {
            return;
        };
        let must_retire = self.slot.must_retire();
        if !must_retire && *lease != Lease::Short {
            return;
        }
        let now = Instant::now();
        if last_use.0 != posted {
            *last_use = (posted, now);
        }
        let mut end = *since + TIME_SLICE;
        if !has_more && channel.completion().unanswered.is_none() {
            end = end.min(if must_retire {
                now
            } else {
                last_use.1 + LINGER
            });
        } else {
            last_use.1 = now;
        }
        match now < end {
            true => channel.source().poll_by(end),
            false => self.stage = Stage::Retiring(false),
        }
    }
}
