//! The race checker.
//!
//! Each rank numbers its operations, and keeps the [`Knowledge`] of which ones, its own and
//! others', have taken effect. It tells each target about its accesses, with what it knew at the
//! time, and the target's [`Ledger`] reports a conflict with any access that was not known to be
//! over. Knowledge spreads through the [`Exchange`]s: a rank leaves it before it signals, unlocks
//! or enters a collective, and collects it afterwards.
//!
//! Accesses are sent in batches, but always before knowledge of them is left anywhere. So a ledger
//! gets ordered accesses in their order. Wherever the checker is imprecise it knows too much, and
//! so may miss a race but does not invent one.

mod access;
mod exchange;
mod knowledge;
mod ledger;
mod loan;
mod origin;
mod region;

pub(crate) use access::{Effect, Role};
pub(crate) use exchange::LONGEST_WORD;
pub(crate) use origin::{Operation, Origin, Word};
pub(crate) use region::Region;

use super::message::{Reader, Writer};
use access::Access;
use exchange::Exchange;
use knowledge::Knowledge;
use ledger::Ledger;

/// The first byte of each item of a batch.
mod item {
    /// What the origin knew of other ranks during the accesses that follow.
    pub(super) const KNOWN: u8 = 0;
    pub(super) const ACCESS: u8 = 1;
    pub(super) const CHANGED_BUFFER: u8 = 2;
    pub(super) const LEAVE_AT_WORD: u8 = 3;
    pub(super) const LEAVE_AT_FLAG: u8 = 4;
    pub(super) const LEAVE_AT_MEETING: u8 = 5;
    pub(super) const COLLECT_AT_WORD: u8 = 6;
    pub(super) const COLLECT_AT_MEETING: u8 = 7;
}

/// A rank's part as the target of accesses.
#[derive(Default)]
pub(super) struct TargetChecker {
    ledger: Ledger,
    exchange: Exchange,
}

impl TargetChecker {
    /// Takes a batch. The answer is the knowledge that it collects, if any.
    pub(super) fn serve(&mut self, batch: &mut Reader, answer: &mut Writer) {
        let mut known = Knowledge::default();
        while !batch.0.is_empty() {
            match batch.take::<u8>() {
                item::KNOWN => known = Knowledge::read(batch),
                item::ACCESS => {
                    let (access, own) = (Access::read(batch), Knowledge::read(batch));
                    self.ledger.enter(access, [&known, &own]);
                }
                item::CHANGED_BUFFER => {
                    let (access, [start, end]) = (Access::read(batch), batch.take());
                    self.ledger.report_change(&access, start..end);
                }
                kind @ (item::LEAVE_AT_WORD | item::LEAVE_AT_FLAG) => {
                    let (word, left) = (batch.take(), Knowledge::read(batch));
                    self.exchange.leave_at(word, &left);
                    if kind == item::LEAVE_AT_FLAG {
                        self.exchange.overheard.get_or_insert_default().join(&left);
                    }
                }
                item::LEAVE_AT_MEETING => {
                    let [team, number] = batch.take();
                    self.exchange
                        .meeting(team, number)
                        .join(&Knowledge::read(batch));
                }
                item::COLLECT_AT_WORD => {
                    let [start, end] = batch.take();
                    self.exchange.collect_at(start..end).write(answer);
                }
                item::COLLECT_AT_MEETING => {
                    let [team, number] = batch.take();
                    self.exchange.meeting(team, number).write(answer);
                }
                kind => unreachable!("no item is of kind {kind}"),
            }
        }
    }

    pub(super) fn allocated(&mut self, allocation: u64, name: String, address: usize) {
        self.ledger.open(allocation, name, address);
    }

    pub(super) fn freed(&mut self, allocation: u64) {
        self.ledger.close(allocation);
        self.exchange.disband(allocation);
    }

    /// The races found here, and the accesses that were forgotten too early.
    pub(super) fn findings(&self) -> [u64; 2] {
        [self.ledger.races, self.ledger.forgotten]
    }
}
