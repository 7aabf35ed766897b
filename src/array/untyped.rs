//! An array without its element type, for this project's own faces.
//!
//! Like [`raw`](crate::raw), it is not part of the stable API. It only says where elements lie, so a
//! face can move them from buffers with any byte strides, in code that is compiled once.

use super::grid::Grid;
use super::pieces::{AxisSpan, Pieces};
use super::{GlobalArray, Share};
use crate::access::Allocation;
use crate::team::Call;
use crate::{Element, Layout, Result, Team};

/// `count` indices of an axis, `step` apart from `first`, which lie `stride` apart in a buffer.
#[derive(Clone, Copy, Default)]
pub struct Run {
    pub first: usize,
    pub step: isize,
    pub count: usize,
    pub stride: isize,
}

/// Takes an owner, elements of its part, and their offset and strides in the buffer.
pub type PieceVisitor<'a> = &'a mut dyn FnMut(usize, &Layout, isize, &[isize]) -> Result<()>;

#[derive(Clone, Copy)]
pub struct UntypedArray<'a> {
    pub team: &'a Team,
    /// Each member's share, in row-major order.
    pub allocation: &'a Allocation,
    grid: &'a Grid,
}

impl<'a> UntypedArray<'a> {
    /// # Safety
    /// Nothing is read or written through its allocation while a member has a local view of the array.
    pub unsafe fn of<T: Element, D>(array: &'a GlobalArray<T, D>) -> Self {
        Self {
            team: &array.storage.team,
            allocation: &array.storage.window.allocation,
            grid: &array.storage.grid,
        }
    }

    pub fn shape(&self) -> &'a [usize] {
        &self.grid.shape
    }

    pub fn share(&self, rank: usize) -> Result<Share> {
        self.team.world_rank(rank).map(|_| self.grid.share(rank))
    }

    /// The owner of an element, and its position in the owner's part.
    pub fn locate(&self, index: &[usize]) -> Result<(usize, usize)> {
        self.grid.locate(index)
    }

    /// Cuts the patch that has one of `runs` on each axis into strided transfers.
    ///
    /// # Panics
    /// If the patch is not within the array.
    pub fn for_each_piece(&self, runs: &[Run], each: PieceVisitor) -> Result<()> {
        assert_eq!(runs.len(), self.grid.shape.len());
        if runs.iter().any(|run| run.count == 0) {
            return Ok(());
        }
        let mut pieces = Pieces::new(self.grid);
        for (axis, (run, &len)) in runs.iter().zip(&self.grid.shape).enumerate() {
            let steps = run.count as isize - 1;
            let step = if steps == 0 { 1 } else { run.step };
            let last = run.first.wrapping_add_signed(steps.saturating_mul(step));
            assert!(
                step != 0 && run.first.max(last) < len,
                "a run leaves its axis"
            );
            let span = AxisSpan {
                start: run.first.min(last),
                step: step.unsigned_abs(),
                count: run.count,
                offset: if step < 0 { steps * run.stride } else { 0 },
                stride: step.signum() * run.stride,
            };
            pieces.add(axis, span);
        }
        pieces.for_each(&mut |piece| each(piece.rank, piece.remote, piece.offset, piece.strides))
    }

    /// Collective. Meets the other members once none has an operation under way. It is a mismatch
    /// unless all give the same `name` and arrays.
    pub fn meet(&self, name: &str, others: &[Self]) -> Result<()> {
        let others: Vec<_> = others.iter().map(|other| other.allocation).collect();
        // The argument keeps it from matching a typed method, whose safety rests on its name.
        let call = Call::on(name, self.allocation, &others).with_arguments("untyped");
        self.team.begin(call)?.quiesce()
    }
}
