//! Making a team by a call of its members alone, as `MPI_Comm_create_group` does.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable, bytes_of};
use farspan_accumulate::ElementType;

use super::Team;
use super::allocate::NewPart;
use crate::access::Mailbox;
use crate::memory::{Contents, lock};
use crate::progress::Wakeup;
use crate::{Error, Result, Window};

/// What each member of a new team tells each other.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    /// A hash of the members, as the sender knows them.
    members: u64,
    workspace: NewPart,
}

const HEADER_BYTES: usize = 8;
const SLOT_BYTES: usize = HEADER_BYTES + size_of::<Introduction>();

/// Makes teams of some ranks of a parent team, without the help of the others.
pub struct SubsetTeams {
    /// On each rank, a mailbox for each rank.
    mailboxes: Window<u8>,
    /// By rank, the teams that it has made with this one.
    made: Mutex<HashMap<usize, u64>>,
}

impl SubsetTeams {
    /// Collective over `parent`.
    pub fn new(parent: &Team) -> Result<Self> {
        let (bytes, element) = (parent.size() * 2 * SLOT_BYTES, ElementType::U8);
        let mailboxes =
            parent.allocate_untyped("subset teams", bytes, element, Contents::LazyZero)?;
        Ok(Self {
            mailboxes: Window::new(mailboxes),
            made: Mutex::default(),
        })
    }

    /// The team of `ranks`: distinct ranks of the parent, the caller among them. Collective over
    /// just those, and any two ranks make the teams that they share in the same order.
    pub fn team(&self, ranks: &[usize]) -> Result<Team> {
        let (mut made, window) = (lock(&self.made), &self.mailboxes);
        let parent = &window.allocation.context;
        if !ranks.contains(&parent.rank()) {
            return Err(Error::invalid(format!(
                "rank {} is not among the ranks {ranks:?}",
                parent.rank()
            )));
        }
        let world_ranks = ranks.iter().map(|&rank| parent.world_rank(rank));
        let context = parent.for_members(world_ranks.collect::<Result<Vec<_>>>()?);
        let mine = Introduction {
            members: BuildHasherDefault::<DefaultHasher>::default().hash_one(ranks),
            workspace: NewPart::workspace(&context),
        };
        let mailbox = |peer| Mailbox {
            peer,
            here: peer * 2 * SLOT_BYTES,
            there: parent.rank() * 2 * SLOT_BYTES,
            header_bytes: HEADER_BYTES,
            slot_bytes: SLOT_BYTES,
        };
        for &rank in ranks {
            let number = made.entry(rank).or_default();
            *number += 1;
            parent.put_internal(mailbox(rank).put(
                window,
                *number,
                0,
                bytes_of(&mine).into(),
            )?)?;
        }
        let mut workspaces = Vec::new();
        for &rank in ranks {
            let (mailbox, number) = (mailbox(rank), made[&rank]);
            let what = || format!("rank {rank} to join a collective of some of the ranks");
            parent.wait_local(Wakeup::Doorbell, &what, || {
                mailbox.has_arrived(window, number)
            })?;
            let theirs: Introduction = mailbox.own_room(window, number).read(0);
            if theirs.members != mine.members {
                parent.abort(&format!(
                    "collective mismatch: this rank named the set {ranks:?}, but rank {rank} another"
                ));
            }
            workspaces.push(theirs.workspace);
        }
        mine.workspace.check(&workspaces, &context)?;
        Ok(Team::new(NewPart::join(&context, workspaces)))
    }
}
