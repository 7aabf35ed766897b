//! Making a team by a call of its members alone, as `MPI_Comm_create_group` does.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable, bytes_of};
use farspan_accumulate::ElementType;

use super::Team;
use super::new_window::{Words, maxima};
use crate::access::{InternalPut, Mailbox};
use crate::memory::{Contents, lock};
use crate::{Error, Result, Signal, Window};

/// What each member of a new team tells each other, in each round.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    tag: u64,
    /// A hash of the members, as the sender knows them.
    members: u64,
    words: Words,
}

const HEADER_BYTES: usize = 8;
const SLOT_BYTES: usize = HEADER_BYTES + size_of::<Introduction>();
/// For each rank: its mailbox's two slots, and a word in which it counts the messages it has taken.
const PEER_BYTES: usize = 2 * SLOT_BYTES + 8;

/// The state of the mailbox with one rank.
#[derive(Default)]
struct Exchange {
    sent: u64,
    taken: u64,
    /// What has been taken out of the mailbox, perhaps by another thread than the one it is for.
    unmatched: VecDeque<Introduction>,
}

/// Makes teams of some ranks of a parent team, without the help of the others.
///
/// Threads may make several at once, so a message does not imply that earlier ones were read, and
/// each is acknowledged.
pub struct SubsetTeams {
    mailboxes: Window<u8>,
    /// By rank.
    exchanges: Mutex<HashMap<usize, Exchange>>,
}

impl SubsetTeams {
    /// Collective over `parent`.
    ///
    /// # Safety
    /// A rank's calls of [`team`](Self::team) with one tag never overlap, and none follows a failed
    /// one. Members could otherwise be paired with each other's windows in different ways.
    pub unsafe fn new(parent: &Team) -> Result<Self> {
        let (bytes, element) = (parent.size() * PEER_BYTES, ElementType::U8);
        let mailboxes =
            parent.allocate_untyped("subset teams", bytes, element, Contents::LazyZero)?;
        Ok(Self {
            mailboxes: Window::new(mailboxes),
            exchanges: Mutex::default(),
        })
    }

    fn mailbox(&self, peer: usize) -> Mailbox {
        Mailbox {
            peer,
            here: peer * PEER_BYTES,
            there: self.mailboxes.allocation.context.rank() * PEER_BYTES,
            header_bytes: HEADER_BYTES,
            slot_bytes: SLOT_BYTES,
        }
    }

    /// Whether `peer` has a free slot for message `number`.
    fn has_room(&self, peer: usize, number: u64) -> bool {
        let count = self.mailbox(peer).here + 2 * SLOT_BYTES;
        number <= self.mailboxes.own_bytes().load::<u64>(count) + 2
    }

    /// Empties the mailbox of `peer`, and sends it `unsent` if there is room.
    fn advance(
        &self,
        peer: usize,
        exchange: &mut Exchange,
        unsent: &mut Option<&Introduction>,
    ) -> Result<()> {
        let (window, mailbox) = (&self.mailboxes, self.mailbox(peer));
        let parent = &window.allocation.context;
        if let Some(mine) = unsent.take_if(|_| self.has_room(peer, exchange.sent + 1)) {
            exchange.sent += 1;
            parent.put_internal(mailbox.put(window, exchange.sent, 0, bytes_of(mine).into())?)?;
        }
        while mailbox.has_arrived(window, exchange.taken + 1) {
            exchange.taken += 1;
            let theirs = mailbox.own_room(window, exchange.taken).read(0);
            exchange.unmatched.push_back(theirs);
            parent.put_internal(InternalPut {
                to: window.at(peer, 0..0)?,
                from: [0_u8; 0].as_slice().into(),
                word: (window.cast()).at(peer, (mailbox.there + 2 * SLOT_BYTES) / 8)?,
                signal: Signal::Set(exchange.taken),
            })?;
        }
        Ok(())
    }

    /// Sends `mine` to each of `ranks`, and returns the first of theirs that has its tag.
    fn all_gather(&self, ranks: &[usize], mine: &Introduction) -> Result<Vec<Introduction>> {
        let (window, parent) = (&self.mailboxes, &self.mailboxes.allocation.context);
        let (mut unsent, mut all) = (vec![Some(mine); ranks.len()], vec![None; ranks.len()]);
        loop {
            // For each rank that is awaited: its next message, and ours if that needs room.
            let (mut awaited, mut exchanges) = (Vec::new(), lock(&self.exchanges));
            for ((&peer, unsent), theirs) in ranks.iter().zip(&mut unsent).zip(&mut all) {
                let exchange = exchanges.entry(peer).or_default();
                self.advance(peer, exchange, unsent)?;
                let at = (exchange.unmatched.iter()).position(|theirs| theirs.tag == mine.tag);
                *theirs = theirs.or_else(|| exchange.unmatched.remove(at?));
                if theirs.is_none() || unsent.is_some() {
                    awaited.push((peer, exchange.taken + 1, unsent.map(|_| exchange.sent + 1)));
                }
            }
            drop(exchanges);
            let Some(&(first, ..)) = awaited.first() else {
                return Ok(all.into_iter().flatten().collect());
            };
            let what = || format!("rank {first} to join a collective of some of the ranks");
            parent.flush()?;
            parent.wait_internal(&what, || {
                awaited.iter().any(|&(peer, incoming, outgoing)| {
                    self.mailbox(peer).has_arrived(window, incoming)
                        || outgoing.is_some_and(|number| self.has_room(peer, number))
                })
            })?;
        }
    }

    /// The team of `ranks`: distinct ranks of the parent, the caller among them. Collective over
    /// just those, which give the same `tag`. Calls with different tags may run at the same time.
    /// Any two ranks make the teams of one tag that they share in the same order.
    pub fn team(&self, ranks: &[usize], tag: u64) -> Result<Team> {
        let parent = &self.mailboxes.allocation.context;
        if !ranks.contains(&parent.rank()) {
            return Err(Error::invalid(format!(
                "rank {} is not among the ranks {ranks:?}",
                parent.rank()
            )));
        }
        parent.check_members(ranks)?;
        let world_ranks = ranks.iter().map(|&rank| parent.world_rank(rank));
        let context = parent.for_members(world_ranks.collect::<Result<Vec<_>>>()?);
        let members = BuildHasherDefault::<DefaultHasher>::default().hash_one(ranks);
        Team::meeting_through(&context, |words| {
            let all = self.all_gather(
                ranks,
                &Introduction {
                    tag,
                    members,
                    words,
                },
            )?;
            if let Some(at) = all.iter().position(|theirs| theirs.members != members) {
                parent.abort(&format!(
                    "collective mismatch: this rank named the set {ranks:?}, but rank {} another",
                    ranks[at]
                ));
            }
            Ok(maxima(all.iter().map(|theirs| theirs.words)))
        })
    }
}
