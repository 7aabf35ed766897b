//! Updating ghost cells with signalled puts between neighbours.
//!
//! In each round a rank tells its neighbours that it is ready, puts to each that has said so, and
//! waits for their puts. Ghost cells are equally wide on both sides, so two ranks always send each
//! other the same number of pieces.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::grid::Grid;
use super::pieces::{AxisSpan, Pieces};
use super::{Storage, invalid};
use crate::team::Collective;
use crate::{Atomic, Compare, Element, Layout, Part, Result, Signal, Team, Window};

/// Stands in for the round of a rank that will start no more.
const LEFT: u64 = u64::MAX;

/// Some of this rank's elements, and the ghost cells that mirror them.
struct Face {
    from: Layout,
    to: Layout,
}

/// A rank that mirrors some of this rank's elements. On a periodic axis it may be this rank.
struct Neighbour {
    rank: usize,
    faces: Vec<Face>,
    /// This rank's two words among the neighbour's signals.
    ready: usize,
    arrived: usize,
}

pub(super) struct GhostExchange {
    /// For each neighbour, the last round for which it is ready; then for each, its pieces so far.
    signals: Window<u64>,
    neighbours: Vec<Neighbour>,
}

impl GhostExchange {
    pub(super) fn new(collective: &mut Collective, grid: &Grid) -> Result<Self> {
        let (team, mut neighbours) = (collective.team, Vec::new());
        for (rank, faces) in faces(grid, team.rank())? {
            let theirs = self::faces(grid, rank)?;
            let ready = theirs.range(..team.rank()).count();
            neighbours.push(Neighbour {
                rank,
                faces,
                ready,
                arrived: theirs.len() + ready,
            });
        }
        Ok(Self {
            signals: collective.allocate(2 * neighbours.len())?,
            neighbours,
        })
    }

    fn signal_ready(&self, team: &Team, round: u64) -> Result<()> {
        self.neighbours.iter().try_for_each(|neighbour| {
            let word = self.signals.at(neighbour.rank, neighbour.ready)?;
            team.atomic(word, Atomic::Set(round))
        })
    }

    /// Keeps neighbours from waiting for a round that this rank will not start.
    pub(super) fn signal_leaving(&self, team: &Team) -> Result<()> {
        self.signal_ready(team, LEFT)
    }

    /// For use between two meetings, while no signal is under way.
    pub(super) fn reset(&self, team: &Team) -> Result<()> {
        let words = self.signals.at(team.rank(), ..)?;
        team.put(words, &vec![0; words.len()])
    }
}

/// What `rank` sends in a round, by neighbour.
fn faces(grid: &Grid, rank: usize) -> Result<BTreeMap<usize, Vec<Face>>> {
    let mut faces = BTreeMap::<_, Vec<_>>::new();
    overlaps(grid, rank).for_each(&mut |piece| {
        let is_interior = piece.rank == rank && piece.remote.offset() as isize == piece.offset;
        if !is_interior {
            faces.entry(piece.rank).or_default().push(Face {
                from: Layout::new(piece.offset as usize, piece.remote.shape(), piece.strides)?,
                to: piece.remote.clone(),
            });
        }
        Ok(())
    })?;
    Ok(faces)
}

/// Where the block of `rank`, and its periodic images, meet the storage of any rank.
fn overlaps(grid: &Grid, rank: usize) -> Pieces<'_> {
    let (own, mut pieces) = (grid.share(rank), Pieces::new(grid));
    for (axis, (cut, stride)) in grid.cuts.iter().zip(own.strides()).enumerate() {
        let (len, width) = (grid.shape[axis] as isize, grid.ghosts[axis] as isize);
        let shifts = [0, -len, len];
        let shifts = &shifts[..if grid.periodic[axis] { 3 } else { 1 }];
        for part in (0..cut.parts()).filter(|&part| cut.indices(part).len > 0) {
            let theirs = cut.indices(part);
            let storage_start = theirs.first as isize - width;
            let storage_end = (theirs.first + theirs.len) as isize + width;
            for shift in shifts {
                let image = own.axes[axis].first as isize + shift;
                let start = image.max(storage_start);
                let end = storage_end.min(image + own.axes[axis].len as isize);
                if start < end {
                    let span = AxisSpan {
                        start: (start - storage_start) as usize,
                        step: 1,
                        count: (end - start) as usize,
                        offset: (start - image + width) * stride,
                        stride,
                    };
                    pieces.add_stored(axis, part, span);
                }
            }
        }
    }
    pieces
}

impl<T: Element> Storage<T> {
    /// Rounds count from 1, within one call of `exclusively`.
    pub(super) fn update_ghosts(&self, round: u64) -> Result<()> {
        let Some(exchange) = &self.exchange else {
            return Ok(());
        };
        // Returning early would leave neighbours writing cells that the caller may then borrow.
        let absent = self
            .exchange_faces(exchange, round)
            .unwrap_or_else(|error| self.team.abort(&format!("updating ghost cells: {error}")));
        absent.first().map_or(Ok(()), |rank| {
            Err(invalid(format!(
                "rank {rank} left with_local without joining ghost update number {round}"
            )))
        })
    }

    /// Returns the neighbours that have left.
    fn exchange_faces(&self, exchange: &GhostExchange, round: u64) -> Result<Vec<usize>> {
        let (team, signals) = (&self.team, &exchange.signals);
        let count = exchange.neighbours.len();
        let (mut served, mut absent) = (SmallVec::<[_; 32]>::from_elem(false, count), Vec::new());
        exchange.signal_ready(team, round)?;
        team.scope(|scope| {
            // Serving neighbours in a fixed order would make one wait for a slow other.
            let ready = team.watch(signals, ..count, Compare::Ge, round)?;
            while let Some(slot) = ready.skipping(&served)?.wait_any()? {
                served[slot] = true;
                let neighbour = &exchange.neighbours[slot];
                if team.wait_until(signals, slot, Compare::Ge, round)? == LEFT {
                    absent.push(neighbour.rank);
                    continue;
                }
                let word = signals.at(neighbour.rank, neighbour.arrived)?;
                for face in &neighbour.faces {
                    let from = Part::new(self.window.own_bytes(), &face.from);
                    let to = self.window.at(neighbour.rank, &face.to)?;
                    scope.put_signal(to, from, word, Signal::Add(1))?;
                }
            }
            Ok(())
        })?;
        for (slot, neighbour) in exchange.neighbours.iter().enumerate() {
            if !absent.contains(&neighbour.rank) {
                let pieces = round * neighbour.faces.len() as u64;
                team.wait_until(signals, count + slot, Compare::Ge, pieces)?;
            }
        }
        Ok(absent)
    }
}
