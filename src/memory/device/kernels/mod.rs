//! Launching the kernels of `kernels.cu`. The driver compiles their PTX for the GPU at hand.

use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use bytemuck::Zeroable;
use farspan_accumulate::{ElementType, Op, Update};
use farspan_strided::{MAX_DIMS, Plan};

use super::Queue;
use super::driver::cuda;
use super::gpu::Handle;
use crate::Result;
use crate::memory::AtomicOp;

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");

const BLOCK_THREADS: usize = 256;
/// The kernels loop over the rest.
const MAX_BLOCKS: usize = 1 << 22;
// As in kernels.cu.
const STEPS: usize = 19;
const UNROLL: usize = 4;
const MAX_PIECES: usize = 248;
const REPLACE: u64 = 7;

/// The strided kernel of each step, and then the three others.
pub(super) struct Kernels(Vec<Handle>);

const PIECES: usize = STEPS;
const ATOMIC: usize = STEPS + 1;
const FOLD: usize = STEPS + 2;

impl Kernels {
    /// Asking for a function loads it, which would otherwise wait for the streams at its first launch.
    pub(super) fn load(_current: &Queue) -> Result<Self> {
        let mut module = null_mut();
        // SAFETY: the context is current, the text ends in a null, and the result is writable.
        unsafe { cuda!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))? };
        let function = |name: String| {
            let (name, mut function) = (CString::new(name).expect("it has no null"), null_mut());
            // SAFETY: the module is never unloaded, and the result is writable.
            unsafe { cuda!(cuModuleGetFunction(&mut function, module, name.as_ptr()))? };
            Ok(Handle(function.cast()))
        };
        let names = (0..STEPS).map(|step| format!("rows_{step}"));
        let names = names.chain(["pieces", "atomic", "fold"].map(String::from));
        names.map(function).collect::<Result<_>>().map(Self)
    }
}

/// An entry of `STEPS` in steps.cuh, with its operands.
struct Step {
    number: usize,
    unit_bytes: usize,
    update: [u64; 3],
}

impl Step {
    /// The step with the widest unit. `alignments` is the OR of all addresses, strides and lengths.
    fn new(update: Option<&Update>, alignments: u64) -> Self {
        use ElementType::*;
        let widest = (alignments | 16).trailing_zeros() as usize;
        let Some(update) = update else {
            return Self {
                number: widest,
                unit_bytes: 1 << widest,
                update: [0; 3],
            };
        };
        let (element, (code, scale)) = (update.element(), update.encode());
        let number = match element {
            I32 | U32 => 5,
            I64 | U64 => 6,
            F32 => 7,
            F64 => 8,
            C32 => 9,
            C64 => 10,
            I8 | U8 => 11,
            I16 | U16 => 12,
            F16 => 13,
            Bf16 => 14,
            other => unreachable!("{other} has no kernel"),
        };
        let is_whole_words = element.bytes() < 4 && widest >= 3;
        let [low, high]: [u64; 2] = bytemuck::cast(scale);
        Self {
            number: number + 4 * usize::from(is_whole_words),
            unit_bytes: if is_whole_words {
                8
            } else {
                element.alignment()
            },
            update: [low, high, u64::from(code != element.code())],
        }
    }
}

#[repr(C)]
struct Rows {
    update: [u64; 3],
    src: u64,
    dst: u64,
    row_units: usize,
    first: usize,
    end: usize,
    segments: usize,
    first_segment: usize,
    end_segment: usize,
    lane_bits: usize,
    levels: usize,
    level: [[u64; 3]; MAX_DIMS],
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Pieces {
    update: [u64; 3],
    step: usize,
    piece_units: usize,
    count: usize,
    in_order: u64,
    piece: [[u64; 2]; MAX_PIECES],
}

/// For each of `entries`, combines blocks of `src` into one block of `dst`, in order. Entry `n` has
/// the block `targets[n]`, and takes those from `sources[starts[n]]` up to `sources[starts[n + 1]]`.
pub(crate) struct Fold {
    pub(crate) src: u64,
    pub(crate) dst: u64,
    pub(crate) entries: usize,
    /// In elements.
    pub(crate) block: usize,
    pub(crate) element: ElementType,
    /// `None` replaces.
    pub(crate) op: Option<Op>,
    /// The addresses of `targets`, `starts` and `sources`. A list at address 0 counts up from 0.
    pub(crate) lists: [u64; 3],
}

/// Each of these only puts work on the stream. What it touches must stay valid for this GPU until
/// the stream has passed it. The two sides of an update hold whole, aligned elements, and its
/// destination is in a window.
impl Queue {
    /// # Safety
    /// `parameters` is the kernel's struct, and the addresses in it are valid.
    unsafe fn launch<T>(&self, kernel: usize, threads: usize, mut parameters: T) -> Result<()> {
        let function = self.device.resources().kernels.0[kernel].0.cast();
        let blocks = threads.div_ceil(BLOCK_THREADS).min(MAX_BLOCKS) as u32;
        let threads = threads.min(BLOCK_THREADS).next_power_of_two() as u32;
        let mut list = [(&raw mut parameters).cast::<c_void>()];
        let (stream, list) = (self.stream, list.as_mut_ptr());
        // SAFETY: the context is current, and the driver copies the parameters before it returns.
        unsafe {
            cuda!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                list,
                null_mut()
            ))
        }
    }

    /// Copies or updates `range` of the packed form of `plan`, which is not empty and splits no element.
    ///
    /// # Safety
    /// That part of both sides is valid.
    pub(crate) unsafe fn move_rows(
        &self,
        (plan, range): (&Plan, Range<usize>),
        [src, dst]: [u64; 2],
        update: Option<&Update>,
    ) -> Result<()> {
        // Only sums of integers are the same in any order.
        let commutes = update.is_some_and(|update| update.element().is_integer());
        if !commutes && !plan.dst_is_disjoint() {
            let rows = plan.walk(range).flat_map(|block| {
                (0..block.rows as isize).map(move |row| {
                    let from = src.wrapping_add((block.src_offset + row * block.src_stride) as u64);
                    let to = dst.wrapping_add((block.dst_offset + row * block.dst_stride) as u64);
                    (block.row_bytes, [from, to])
                })
            });
            // SAFETY: these are the rows of the range.
            return unsafe { self.move_pieces(rows, update) };
        }
        let mut level = [[0; 3]; MAX_DIMS];
        let mut alignments = src | dst | (plan.row_bytes() | range.start | range.end) as u64;
        for (entry, from) in level.iter_mut().zip(plan.levels()) {
            *entry = [
                from.count as u64,
                from.src_stride as u64,
                from.dst_stride as u64,
            ];
            alignments |= entry[1] | entry[2];
        }
        let step = Step::new(update, alignments);
        let [row_units, first, end] =
            [plan.row_bytes(), range.start, range.end].map(|bytes| bytes / step.unit_bytes);
        // A warp shares a long row. The threads of a short one cover at least 64 bytes in a turn.
        let lanes = (row_units
            .div_ceil(UNROLL)
            .max(row_units.min(64 / step.unit_bytes)))
        .min(32)
        .next_power_of_two();
        let segments = row_units.div_ceil(lanes * UNROLL);
        let segment_of = |unit| unit / row_units * segments + unit % row_units / (lanes * UNROLL);
        let (first_segment, end_segment) = (segment_of(first), segment_of(end - 1) + 1);
        let rows = Rows {
            update: step.update,
            src,
            dst,
            row_units,
            first,
            end,
            segments,
            first_segment,
            end_segment,
            lane_bits: lanes.ilog2() as usize,
            levels: plan.levels().len(),
            level,
        };
        let threads = (end_segment - first_segment).saturating_mul(lanes);
        // SAFETY: the kernel touches just the range, in units that everything is aligned to.
        unsafe { self.launch(step.number, threads, rows) }
    }

    /// Copies or updates pieces, each a length that is not 0, a source and a destination. Those that
    /// overlap run in order.
    ///
    /// # Safety
    /// Both sides of every piece are valid.
    pub(crate) unsafe fn move_pieces(
        &self,
        pieces: impl Iterator<Item = (usize, [u64; 2])>,
        update: Option<&Update>,
    ) -> Result<()> {
        let mut pieces = pieces.peekable();
        while let Some(&(bytes, _)) = pieces.peek() {
            let (mut batch, mut alignments) = (Pieces::zeroed(), bytes as u64);
            while batch.count < MAX_PIECES
                && let Some((_, ends)) = pieces.next_if(|next| next.0 == bytes)
            {
                (batch.piece[batch.count], batch.count) = (ends, batch.count + 1);
                alignments |= ends[0] | ends[1];
            }
            let mut starts = batch.piece.map(|[_, dst]| dst);
            let starts = &mut starts[..batch.count];
            starts.sort_unstable();
            let overlap = starts
                .windows(2)
                .any(|pair| pair[1] - pair[0] < bytes as u64);
            let step = Step::new(update, alignments);
            (batch.update, batch.step) = (step.update, step.number);
            (batch.piece_units, batch.in_order) = (bytes / step.unit_bytes, overlap.into());
            let threads = batch.piece_units * if overlap { 1 } else { batch.count };
            // SAFETY: the kernel touches just the pieces, in units that they are aligned to.
            unsafe { self.launch(PIECES, threads.next_power_of_two(), batch)? };
        }
        Ok(())
    }

    /// Applies `op` after the stream's earlier writes have become visible everywhere.
    ///
    /// # Safety
    /// `word` is valid and aligned. `previous` is 0, or takes the old value in 8 aligned bytes.
    pub(crate) unsafe fn atomic(&self, op: &AtomicOp, word: u64, previous: u64) -> Result<()> {
        let parameters = [
            word,
            previous,
            op.kind as u64,
            op.wide.into(),
            op.operand,
            op.expected,
        ];
        // SAFETY: the kernel touches just those two words.
        unsafe { self.launch(ATOMIC, 1, parameters) }
    }

    /// # Safety
    /// The lists and the blocks that they name are valid and aligned.
    pub(crate) unsafe fn fold(&self, fold: &Fold) -> Result<()> {
        let (entries, block, [targets, starts, sources]) = (fold.entries, fold.block, fold.lists);
        let (element, op) = (
            fold.element.code().into(),
            fold.op.map_or(REPLACE, |op| op.code().into()),
        );
        let parameters = [
            fold.src,
            fold.dst,
            entries as u64,
            block as u64,
            element,
            op,
            targets,
            starts,
            sources,
        ];
        match entries * block {
            0 => Ok(()),
            // SAFETY: the kernel touches just the lists and their blocks.
            threads => unsafe { self.launch(FOLD, threads, parameters) },
        }
    }
}
