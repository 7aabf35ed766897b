//! The bytes between an origin and a server, on any link. All ranks share one byte order.
//!
//! A connection starts with a `Hello`, which gets a `Reply`. Then each request is a `Header`, the
//! parts that the header calls for, and the payload of a write. Requests take effect in order, so
//! any reply proves that all earlier ones have. A get's payload follows its `Reply`.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use farspan_accumulate::Update;
use farspan_strided::{Level, MAX_DIMS, Plan};

use crate::boot::Secret;
use crate::memory::{AtomicKind, AtomicOp, Key};
use crate::route::shape::Side;

/// The most pieces in one request's address list.
pub(super) const MAX_PIECES: usize = 4096;
/// The longest piece in an address list.
pub(super) const MAX_PIECE_BYTES: usize = 4096;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) secret: Secret,
    /// The origin, for messages.
    pub(super) rank: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Reply {
    /// 0, or a `Refusal`, after which the server hangs up.
    pub(super) refusal: u64,
    pub(super) value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Malformed = 1,
    NoAllocation,
    OutOfBounds,
}

impl Reply {
    pub(super) fn objection(&self) -> Option<&'static str> {
        match self.refusal {
            0 => None,
            code if code == Refusal::NoAllocation as u64 => {
                Some("it names memory that has been freed")
            }
            code if code == Refusal::OutOfBounds as u64 => {
                Some("it is out of bounds or misaligned")
            }
            _ => Some("it is malformed"),
        }
    }
}

/// A word in an allocation, and an atomic on it.
#[derive(Clone, Copy, Debug)]
pub(super) struct WordOp {
    pub(super) key: Key,
    pub(super) offset: usize,
    pub(super) op: AtomicOp,
}

/// The remote side of a transfer.
pub(super) struct Region {
    pub(super) key: Key,
    pub(super) offset: usize,
    pub(super) side: Side,
}

pub(super) enum Task {
    /// Nothing: its reply is a fence.
    Nothing,
    /// A put, or an accumulate, then perhaps a signal.
    Write {
        region: Region,
        update: Option<Update>,
        signal: Option<WordOp>,
    },
    Read(Region),
    /// Replies with the previous value.
    Atomic(WordOp),
    /// Takes a holder off an allocation, and replies whether it was the last.
    Release(Key),
}

pub(super) struct Request {
    pub(super) task: Task,
    pub(super) wants_reply: bool,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    task: u8,
    flags: u8,
    update: u8,
    form: u8,
    /// Levels or pieces.
    count: u32,
    key: Key,
    offset: u64,
    row_bytes: u64,
}

const NOTHING: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const ATOMIC: u8 = 3;
const RELEASE: u8 = 4;

const WANTS_REPLY: u8 = 1;
/// A 16-byte scale follows the header.
const HAS_UPDATE: u8 = 2;
/// A `WireWord` follows.
const HAS_WORD: u8 = 4;

/// `count` `WireLevel`s follow, innermost first; none if it is contiguous.
const STRIDED: u8 = 0;
/// `count` offsets of 8 bytes follow.
const LISTED: u8 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireLevel {
    count: u64,
    stride: i64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireWord {
    kind: u32,
    wide: u32,
    key: Key,
    offset: u64,
    operand: u64,
    expected: u64,
}

impl Header {
    /// The length of the header and the parts that follow it.
    fn encoded_bytes(&self) -> Result<usize, Refusal> {
        let optional = |flag, bytes| if self.flags & flag == 0 { 0 } else { bytes };
        let shape = match (self.form, self.count as usize) {
            (STRIDED, levels @ ..=MAX_DIMS) => levels * size_of::<WireLevel>(),
            (LISTED, pieces @ ..=MAX_PIECES) => pieces * size_of::<u64>(),
            _ => return Err(Refusal::Malformed),
        };
        Ok(size_of::<Self>()
            + optional(HAS_UPDATE, 16)
            + optional(HAS_WORD, size_of::<WireWord>())
            + shape)
    }
}

impl Request {
    fn parts(&self) -> (Header, Option<&Region>, Option<&Update>, Option<&WordOp>) {
        let mut header = Header::zeroed();
        let (task, region, update, word) = match &self.task {
            Task::Nothing => (NOTHING, None, None, None),
            Task::Write {
                region,
                update,
                signal,
            } => (WRITE, Some(region), update.as_ref(), signal.as_ref()),
            Task::Read(region) => (READ, Some(region), None, None),
            Task::Atomic(word) => (ATOMIC, None, None, Some(word)),
            Task::Release(key) => {
                header.key = *key;
                (RELEASE, None, None, None)
            }
        };
        header.task = task;
        header.flags = u8::from(self.wants_reply) * WANTS_REPLY
            + u8::from(update.is_some()) * HAS_UPDATE
            + u8::from(word.is_some()) * HAS_WORD;
        header.update = update.map_or(0, |update| update.encode().0);
        if let Some(region) = region {
            let (form, count, row_bytes) = match &region.side {
                Side::Contiguous(bytes) => (STRIDED, 0, *bytes),
                Side::Strided(plan) => (STRIDED, plan.levels().len(), plan.row_bytes()),
                Side::Listed {
                    piece_bytes,
                    offsets,
                    ..
                } => (LISTED, offsets.len(), *piece_bytes),
            };
            (header.form, header.count, header.row_bytes) = (form, count as u32, row_bytes as u64);
            (header.key, header.offset) = (region.key, region.offset as u64);
        }
        (header, region, update, word)
    }

    /// The length of the encoding, without the payload.
    pub(super) fn encoded_bytes(&self) -> usize {
        self.parts()
            .0
            .encoded_bytes()
            .expect("origins keep to the limits")
    }

    pub(super) fn encode(&self, mut write: impl FnMut(&[u8])) {
        let (header, region, update, word) = self.parts();
        write(bytes_of(&header));
        if let Some(update) = update {
            write(&update.encode().1);
        }
        if let Some(&WordOp {
            key,
            offset,
            op:
                AtomicOp {
                    kind,
                    wide,
                    operand,
                    expected,
                },
        }) = word
        {
            write(bytes_of(&WireWord {
                kind: kind as u32,
                wide: wide.into(),
                key,
                offset: offset as u64,
                operand,
                expected,
            }));
        }
        match region.map(|region| &region.side) {
            None | Some(Side::Contiguous(_)) => {}
            Some(Side::Strided(plan)) => plan.levels().iter().for_each(|level| {
                let stride = if header.task == READ {
                    level.src_stride
                } else {
                    level.dst_stride
                };
                write(bytes_of(&WireLevel {
                    count: level.count as u64,
                    stride: stride as i64,
                }));
            }),
            Some(Side::Listed { offsets, .. }) => write(bytemuck::cast_slice(offsets)),
        }
    }

    /// The request at the start of `bytes` and its length, or `None` if it is not all there yet.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>, Refusal> {
        let Some(header) = bytes
            .get(..size_of::<Header>())
            .map(pod_read_unaligned::<Header>)
        else {
            return Ok(None);
        };
        let length = header.encoded_bytes()?;
        let Some(mut rest) = bytes.get(size_of::<Header>()..length) else {
            return Ok(None);
        };
        let mut optional = |flag, bytes| {
            rest.split_off(..bytes * usize::from(header.flags & flag != 0))
                .filter(|part| !part.is_empty())
        };
        let update = optional(HAS_UPDATE, 16)
            .map(|scale| {
                Update::decode(header.update, pod_read_unaligned(scale)).ok_or(Refusal::Malformed)
            })
            .transpose()?;
        let word = optional(HAS_WORD, size_of::<WireWord>())
            .map(decode_word)
            .transpose()?;
        let region = |is_source| {
            let side = decode_side(&header, rest, is_source).ok_or(Refusal::Malformed)?;
            Ok(Region {
                key: header.key,
                offset: header.offset as usize,
                side,
            })
        };
        let task = match (header.task, word) {
            (NOTHING, None) => Task::Nothing,
            (WRITE, signal) => Task::Write {
                region: region(false)?,
                update,
                signal,
            },
            (READ, None) => Task::Read(region(true)?),
            (ATOMIC, Some(word)) => Task::Atomic(word),
            (RELEASE, None) => Task::Release(header.key),
            _ => return Err(Refusal::Malformed),
        };
        Ok(Some((
            Self {
                task,
                wants_reply: header.flags & WANTS_REPLY != 0,
            },
            length,
        )))
    }
}

fn decode_word(bytes: &[u8]) -> Result<WordOp, Refusal> {
    let WireWord {
        kind,
        wide,
        key,
        offset,
        operand,
        expected,
    } = pod_read_unaligned(bytes);
    let kind = u8::try_from(kind)
        .ok()
        .and_then(AtomicKind::from_code)
        .ok_or(Refusal::Malformed)?;
    Ok(WordOp {
        key,
        offset: offset as usize,
        op: AtomicOp {
            kind,
            wide: wide != 0,
            operand,
            expected,
        },
    })
}

fn decode_side(header: &Header, bytes: &[u8], is_source: bool) -> Option<Side> {
    let row_bytes = header.row_bytes as usize;
    if header.form == LISTED {
        let offsets = bytes
            .chunks_exact(size_of::<u64>())
            .map(pod_read_unaligned)
            .collect();
        let side = Side::Listed {
            piece_bytes: row_bytes,
            offsets,
            is_source,
        };
        return (1..=MAX_PIECE_BYTES).contains(&row_bytes).then_some(side);
    }
    if bytes.is_empty() {
        return Some(Side::Contiguous(row_bytes));
    }
    let levels = bytes
        .chunks_exact(size_of::<WireLevel>())
        .map(pod_read_unaligned)
        .map(|WireLevel { count, stride }| Level {
            count: count as usize,
            src_stride: stride as isize,
            dst_stride: stride as isize,
        });
    let plan = Plan::new(row_bytes, levels).ok()?;
    Some(Side::strided(if is_source {
        plan.packing()
    } else {
        plan.unpacking()
    }))
}
