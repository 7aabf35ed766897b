//! Walking the rows of a plan, a block at a time.

use std::iter::FusedIterator;
use std::ops::Range;

use crate::{Level, MAX_DIMS, Plan};

/// Equally spaced rows: the innermost two dimensions of a [`Plan`], or a part of them. In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where the first row starts, relative to the plan's source pointer.
    pub src_offset: isize,
    /// Where the first row starts, relative to the plan's destination pointer.
    pub dst_offset: isize,
    /// The length of each row; never 0.
    pub row_bytes: usize,
    /// The number of rows; never 0.
    pub rows: usize,
    /// The distance between rows in the source.
    pub src_stride: isize,
    /// The distance between rows in the destination.
    pub dst_stride: isize,
}

/// A position among the whole blocks of a plan, counted like an odometer.
#[derive(Clone, Debug)]
struct Cursor<'a> {
    block: Block,
    outer: &'a [Level],
    index: [usize; MAX_DIMS],
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    fn new(plan: &'a Plan) -> Self {
        let row_bytes = plan.row_bytes();
        let stride = row_bytes as isize;
        let (
            Level {
                count: rows,
                src_stride,
                dst_stride,
            },
            outer,
        ) = match plan.levels() {
            [inner, outer @ ..] => (*inner, outer),
            none => (
                Level {
                    count: 1,
                    src_stride: stride,
                    dst_stride: stride,
                },
                none,
            ),
        };
        let block = Block {
            src_offset: 0,
            dst_offset: 0,
            row_bytes,
            rows,
            src_stride,
            dst_stride,
        };
        Self {
            block,
            outer,
            index: [0; MAX_DIMS],
        }
    }

    /// Moves from the first block to the one numbered `blocks`.
    #[inline]
    fn skip(&mut self, mut blocks: usize) {
        for (level, index) in self.outer.iter().zip(&mut self.index) {
            (blocks, *index) = (blocks / level.count, blocks % level.count);
            self.block
                .shift(*index as isize, level.src_stride, level.dst_stride);
        }
    }

    /// Moves to the next block, if there is one.
    #[inline(always)]
    fn advance(&mut self) -> bool {
        for (level, index) in self.outer.iter().zip(&mut self.index) {
            if *index + 1 < level.count {
                *index += 1;
                self.block.shift(1, level.src_stride, level.dst_stride);
                return true;
            }
            self.block
                .shift(-(*index as isize), level.src_stride, level.dst_stride);
            *index = 0;
        }
        false
    }
}

impl Block {
    #[inline(always)]
    fn shift(&mut self, steps: isize, src_stride: isize, dst_stride: isize) {
        self.src_offset += steps * src_stride;
        self.dst_offset += steps * dst_stride;
    }
}

impl Plan {
    /// Calls `f` with every block, in order. An empty plan has none.
    #[inline(always)]
    pub fn for_each_block(&self, mut f: impl FnMut(Block)) {
        let mut cursor = Cursor::new(self);
        let mut more = self.bytes() != 0;
        while more {
            f(cursor.block);
            more = cursor.advance();
        }
    }

    /// Whether each block should prefetch the next. Short blocks end before the CPU has learned their
    /// stride, which matters once the rows no longer come from its nearest caches.
    #[doc(hidden)]
    #[inline]
    pub fn prefetches_blocks(&self) -> bool {
        let row_bytes = self.row_bytes();
        // Elsewhere `prefetch` does nothing.
        cfg!(target_arch = "x86_64")
            && matches!(self.levels(), [inner, _, ..] if row_bytes * inner.count <= 16 << 10)
            && (64..=512).contains(&row_bytes)
            && self.bytes() >= 256 << 10
    }

    /// As `for_each_block`, with the next block too. The last is its own next.
    #[inline(always)]
    pub(crate) fn for_each_block_and_next(&self, mut f: impl FnMut(Block, &Block)) {
        let mut cursor = Cursor::new(self);
        let mut more = self.bytes() != 0;
        while more {
            let block = cursor.block;
            more = cursor.advance();
            f(block, if more { &cursor.block } else { &block });
        }
    }

    /// The blocks that make up `range` of the packed stream, which is all rows laid end to end.
    ///
    /// The range may start and stop at any byte; a part of a row is a block of its own. The cost
    /// of starting does not depend on the position, so chunks can be handled in any order.
    ///
    /// # Panics
    /// If `range` is not within `0..self.bytes()`.
    #[inline]
    pub fn walk(&self, range: Range<usize>) -> Walker<'_> {
        let (Range { start, end }, bytes) = (range, self.bytes());
        assert!(
            start <= end && end <= bytes,
            "bytes {start}..{end} of a transfer of {bytes}"
        );
        let mut walker = Walker {
            cursor: Cursor::new(self),
            row: 0,
            byte: 0,
            left: end - start,
        };
        if start != 0 {
            let Block {
                row_bytes, rows, ..
            } = walker.cursor.block;
            let row = start / row_bytes;
            (walker.row, walker.byte) = (row % rows, start % row_bytes);
            walker.cursor.skip(row / rows);
        }
        walker
    }
}

/// The blocks of a part of a plan, from [`Plan::walk`].
#[derive(Clone, Debug)]
pub struct Walker<'a> {
    cursor: Cursor<'a>,
    /// The next row within the cursor's block.
    row: usize,
    /// The next byte within that row.
    byte: usize,
    /// The bytes still to be walked.
    left: usize,
}

impl Iterator for Walker<'_> {
    type Item = Block;

    #[inline(always)]
    fn next(&mut self) -> Option<Block> {
        if self.left == 0 {
            return None;
        }
        let mut block = self.cursor.block;
        block.shift(self.row as isize, block.src_stride, block.dst_stride);
        block.rows -= self.row;
        if self.byte != 0 || self.left < block.row_bytes {
            block.shift(self.byte as isize, 1, 1);
            block.row_bytes = self.left.min(block.row_bytes - self.byte);
            block.rows = 1;
            self.byte = 0;
        } else if self.left < block.rows * block.row_bytes {
            block.rows = self.left / block.row_bytes;
        }
        self.left -= block.rows * block.row_bytes;
        self.row += block.rows;
        if self.row == self.cursor.block.rows {
            self.row = 0;
            self.cursor.advance();
        }
        Some(block)
    }
}

impl FusedIterator for Walker<'_> {}
