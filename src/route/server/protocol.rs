//! The bytes between an origin and a server, on any transport. All ranks share one byte order.
//!
//! A connection starts with a greeting. Each request is a `Header`, the parts that it calls for,
//! and the payload of a write. Writes take effect in order, so any reply proves that all earlier
//! ones have. A reply starts with `REPLY`, and what was fetched follows it.

use std::io;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use farspan_accumulate::Update;
use farspan_strided::{Level, MAX_DIMS, Plan};

use crate::memory::{AtomicKind, AtomicOp, Key, Span};
use crate::route::Place;
use crate::route::region::{Rows, Side};

/// The most pieces in one request's address list.
pub(in crate::route) const MAX_PIECES: usize = 4096;
/// An origin sends no request while the headers of those that it awaits replies to are this long.
pub(super) const MAX_UNANSWERED_BYTES: usize = 128 << 10;

/// The first byte of a reply. That of a request is its task.
pub(super) const REPLY: u8 = 0xff;
pub(super) const REPLY_BYTES: usize = 8;
/// What comes before a payload of `PADDED_FROM` bytes or more is padded to a multiple of this. A
/// kernel copies the payload to just behind it, at the start of a page. On AMD processors that is
/// ten times slower if the destination is 1 to 31 bytes further into its page than the source.
pub(super) const PADDING: usize = 64;
pub(in crate::route) const PADDED_FROM: usize = 16 << 10;

/// Why a server closes a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("it is malformed")]
    Malformed = 1,
    #[error("it names memory that has been freed")]
    NoAllocation,
    #[error("it is out of bounds or misaligned")]
    OutOfBounds,
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal)
    }
}

/// The start of a reply that has `payload_bytes`.
pub(super) fn reply(payload_bytes: usize) -> &'static [u8] {
    const START: [u8; PADDING] = {
        let mut bytes = [0; PADDING];
        bytes[0] = REPLY;
        bytes
    };
    &START[..if payload_bytes < PADDED_FROM {
        REPLY_BYTES
    } else {
        PADDING
    }]
}

impl Refusal {
    pub(super) fn reply(self) -> [u8; REPLY_BYTES] {
        [REPLY, self as u8, 0, 0, 0, 0, 0, 0]
    }

    /// The refusal in the part of a reply that has come, if any.
    pub(super) fn in_reply(reply: &[u8]) -> Option<Self> {
        let code = *reply.get(1).filter(|&&code| code != 0)?;
        let mut known = [Self::NoAllocation, Self::OutOfBounds].into_iter();
        Some(
            known
                .find(|&known| known as u8 == code)
                .unwrap_or(Self::Malformed),
        )
    }
}

/// What a rank opens a connection for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::route) enum Purpose {
    /// Its own bulk requests.
    Bulk,
    /// Its own small requests.
    Small,
    /// Those, and the small requests of the other end.
    Shared,
    /// Asking the other end to open a shared one.
    CallBack,
}

/// A word in an allocation, and an atomic on it.
#[derive(Clone, Copy)]
pub(in crate::route) struct WordOp {
    pub(in crate::route) key: Key,
    pub(in crate::route) offset: usize,
    pub(in crate::route) op: AtomicOp,
}

impl WordOp {
    pub(in crate::route) fn new(word: &Place, op: AtomicOp) -> Self {
        let (key, offset) = (word.target.key(), word.offset);
        Self { key, offset, op }
    }
}

/// The target's side of a transfer: an allocation, the offset of a base in it, and rows from there.
pub(in crate::route) struct RemoteSide {
    pub(in crate::route) key: Key,
    pub(in crate::route) offset: usize,
    pub(in crate::route) side: Side,
}

pub(in crate::route) enum Task {
    /// Nothing: its reply is a fence.
    Nothing,
    Greeting(Purpose),
    /// As `Nothing`. Once its reply has come, the origin may close the connection in any way.
    Farewell,
    /// A put, or an accumulate, then perhaps a signal.
    Write {
        remote: RemoteSide,
        update: Option<Update>,
        signal: Option<WordOp>,
    },
    Read(RemoteSide),
    /// It fetches the previous value.
    Atomic(WordOp),
    /// Takes a holder off an allocation. It fetches a byte that says whether that was the last.
    Release(Key),
    /// Says that nobody holds the window of `key` any more, as the world rank `from` knows.
    Free {
        key: Key,
        from: u32,
    },
}

/// A [`Task::Write`] of consecutive bytes with all its payload, which is too short to be padded.
/// Both ends handle it in one piece, with none of the cursors that a longer one needs.
#[derive(Clone, Copy)]
pub(in crate::route) struct ShortWrite<'a> {
    pub(in crate::route) key: Key,
    pub(in crate::route) offset: usize,
    pub(in crate::route) update: Option<Update>,
    pub(in crate::route) signal: Option<WordOp>,
    pub(in crate::route) payload: Span<'a>,
}

impl<'a> ShortWrite<'a> {
    #[inline(always)]
    pub(super) fn side(&self) -> Side {
        Side::contiguous(self.payload.len(), false)
    }

    #[inline(always)]
    pub(super) fn task(&self) -> Task {
        let (key, offset, side) = (self.key, self.offset, self.side());
        Task::Write {
            remote: RemoteSide { key, offset, side },
            update: self.update,
            signal: self.signal,
        }
    }

    /// The request at the start of `bytes` and the length of its header, if that is one and all there.
    #[inline(always)]
    pub(super) fn decode(bytes: &'a [u8]) -> Option<(Self, Flags, usize)> {
        let mut rest = bytes;
        let header: Header = pod_read_unaligned(rest.split_off(..size_of::<Header>())?);
        let form = (header.task, header.form, header.count);
        (form == (WRITE, STRIDED, 0) && header.flags & PADDED == 0).then_some(())?;
        let (update, signal) = decode_options(&header, &mut rest)?;
        let write = Self {
            key: header.key,
            offset: header.offset as usize,
            update,
            signal,
            payload: rest.get(..header.row_bytes as usize)?.into(),
        };
        Some((write, header.flags(), bytes.len() - rest.len()))
    }
}

/// A [`Task::Read`] of consecutive bytes whose reply is too short to be padded. A server answers it
/// in one piece.
#[derive(Clone, Copy)]
pub(super) struct ShortRead {
    pub(super) key: Key,
    pub(super) offset: usize,
    pub(super) bytes: usize,
    pub(super) flags: Flags,
}

impl ShortRead {
    pub(super) const ENCODED_BYTES: usize = size_of::<Header>();

    /// The request at the start of `bytes`, if that is one and all there.
    #[inline(always)]
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let header: Header = pod_read_unaligned(bytes.get(..Self::ENCODED_BYTES)?);
        let is_short = (header.task, header.form, header.count) == (READ, STRIDED, 0)
            && header.flags & !HAS_ALL_REPLIES == WANTS_REPLY | FETCHES
            && header.row_bytes < PADDED_FROM as u64;
        is_short.then(|| Self {
            key: header.key,
            offset: header.offset as usize,
            bytes: header.row_bytes as usize,
            flags: header.flags(),
        })
    }
}

/// What a request says about replies.
#[derive(Clone, Copy, Default)]
pub(super) struct Flags {
    pub(super) wants_reply: bool,
    /// The reply is to have a payload.
    pub(super) fetches: bool,
    /// The origin has received the replies to all its earlier requests.
    pub(super) has_all_replies: bool,
}

/// A decoded request.
pub(super) struct Received {
    pub(super) task: Task,
    pub(super) flags: Flags,
    /// Its length without the payload.
    pub(super) header_bytes: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    task: u8,
    flags: u8,
    /// The code of an update, or the purpose of a greeting.
    detail: u8,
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
const GREETING: u8 = 5;
const FREE: u8 = 6;
const FAREWELL: u8 = 7;

const WANTS_REPLY: u8 = 1;
/// A 16-byte scale follows the header.
const HAS_UPDATE: u8 = 2;
/// A `WireWord` follows.
const HAS_WORD: u8 = 4;
const FETCHES: u8 = 8;
/// Zeros follow the other parts, up to a multiple of `PADDING`.
const PADDED: u8 = 16;
const HAS_ALL_REPLIES: u8 = 32;

/// `count` `WireLevel`s follow, innermost first; none if it is contiguous.
const STRIDED: u8 = 0;
/// `count` offsets of 8 bytes follow.
const LISTED: u8 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireLevel {
    count: usize,
    stride: isize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct WireWord {
    kind: u32,
    wide: u32,
    key: Key,
    offset: usize,
    operand: u64,
    expected: u64,
}

impl Header {
    #[inline(always)]
    fn flags(&self) -> Flags {
        Flags {
            wants_reply: self.flags & WANTS_REPLY != 0,
            fetches: self.flags & FETCHES != 0,
            has_all_replies: self.flags & HAS_ALL_REPLIES != 0,
        }
    }

    /// The length of the header and the parts that follow it, without and with the padding.
    #[inline(always)]
    fn encoded_bytes(&self) -> Result<(usize, usize), Refusal> {
        let optional = |flag, bytes| if self.flags & flag == 0 { 0 } else { bytes };
        let rows = match (self.form, self.count as usize) {
            (STRIDED, levels @ ..=MAX_DIMS) => levels * size_of::<WireLevel>(),
            (LISTED, pieces @ ..=MAX_PIECES) => pieces * size_of::<u64>(),
            _ => return Err(Refusal::Malformed),
        };
        let word = optional(HAS_WORD, size_of::<WireWord>());
        let bytes = size_of::<Self>() + optional(HAS_UPDATE, 16) + word + rows;
        Ok((
            bytes,
            bytes + optional(PADDED, bytes.wrapping_neg() % PADDING),
        ))
    }
}

impl Task {
    #[inline(always)]
    fn parts(&self) -> (Header, Option<&Side>, Option<[u8; 16]>, Option<&WordOp>) {
        let mut header = Header::zeroed();
        let (mut scale, mut word, mut remote_side) = (None, None, None);
        match self {
            Self::Nothing => header.task = NOTHING,
            Self::Farewell => header.task = FAREWELL,
            Self::Greeting(purpose) => (header.task, header.detail) = (GREETING, *purpose as u8),
            Self::Write {
                remote,
                update,
                signal,
            } => {
                let (code, bytes) = update.as_ref().map(Update::encode).unzip();
                (header.task, header.detail) = (WRITE, code.unwrap_or(0));
                (scale, word, remote_side) = (bytes, signal.as_ref(), Some(remote));
            }
            Self::Read(remote) => (header.task, remote_side) = (READ, Some(remote)),
            Self::Atomic(op) => (header.task, word) = (ATOMIC, Some(op)),
            Self::Release(key) => (header.task, header.key) = (RELEASE, *key),
            &Self::Free { key, from } => {
                (header.task, header.key, header.offset) = (FREE, key, from.into());
            }
        }
        header.flags = u8::from(scale.is_some()) * HAS_UPDATE + u8::from(word.is_some()) * HAS_WORD;
        if let Some(remote) = remote_side {
            let (form, count, row_bytes) = match &remote.side.rows {
                Rows::Contiguous(bytes) => (STRIDED, 0, *bytes),
                Rows::Strided(plan) => (STRIDED, plan.levels().len(), plan.row_bytes()),
                Rows::Listed {
                    piece_bytes,
                    offsets,
                } => (LISTED, offsets.len(), *piece_bytes),
            };
            (header.form, header.count, header.row_bytes) = (form, count as u32, row_bytes as u64);
            (header.key, header.offset) = (remote.key, remote.offset as u64);
            header.flags +=
                PADDED * u8::from(header.task == WRITE && remote.side.bytes() >= PADDED_FROM);
        }
        (header, remote_side.map(|remote| &remote.side), scale, word)
    }

    /// The length of the encoding, without the payload.
    #[inline(always)]
    pub(super) fn encoded_bytes(&self) -> usize {
        self.parts()
            .0
            .encoded_bytes()
            .expect("origins keep to the limits")
            .1
    }

    #[inline(always)]
    pub(super) fn encode(&self, flags: Flags, mut write: impl FnMut(&[u8])) {
        let (mut header, side, scale, word) = self.parts();
        header.flags += u8::from(flags.wants_reply) * WANTS_REPLY
            + u8::from(flags.fetches) * FETCHES
            + u8::from(flags.has_all_replies) * HAS_ALL_REPLIES;
        write(bytes_of(&header));
        scale.inspect(|scale| write(scale));
        if let Some(&WordOp { key, offset, op }) = word {
            write(bytes_of(&WireWord {
                kind: op.kind as u32,
                wide: op.wide.into(),
                key,
                offset,
                operand: op.operand,
                expected: op.expected,
            }));
        }
        match side.map(|side| (&side.rows, side.is_source)) {
            None | Some((Rows::Contiguous(_), _)) => {}
            Some((Rows::Strided(plan), is_source)) => {
                for &Level {
                    count,
                    src_stride,
                    dst_stride,
                } in plan.levels()
                {
                    let stride = if is_source { src_stride } else { dst_stride };
                    write(bytes_of(&WireLevel { count, stride }));
                }
            }
            Some((Rows::Listed { offsets, .. }, _)) => write(bytemuck::cast_slice(offsets)),
        }
        if header.flags & PADDED != 0 {
            let (unpadded, padded) = header.encoded_bytes().expect("origins keep to the limits");
            write(&[0; PADDING][..padded - unpadded]);
        }
    }

    /// The request at the start of `bytes`, or `None` if its header is not all there yet.
    #[inline(always)]
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<Received>, Refusal> {
        let Some(header) = bytes
            .get(..size_of::<Header>())
            .map(pod_read_unaligned::<Header>)
        else {
            return Ok(None);
        };
        let (unpadded, header_bytes) = header.encoded_bytes()?;
        let Some(rest) = bytes
            .get(..header_bytes)
            .map(|all| &all[size_of::<Header>()..unpadded])
        else {
            return Ok(None);
        };
        Ok(Some(Received {
            task: decode_task(&header, rest).ok_or(Refusal::Malformed)?,
            flags: header.flags(),
            header_bytes,
        }))
    }
}

/// Takes the update and the word off `rest`, where `header` has them.
#[inline(always)]
fn decode_options(header: &Header, rest: &mut &[u8]) -> Option<(Option<Update>, Option<WordOp>)> {
    let (mut update, mut word) = (None, None);
    if header.flags & HAS_UPDATE != 0 {
        update = Some(Update::decode(
            header.detail,
            pod_read_unaligned(rest.split_off(..16)?),
        )?);
    }
    if header.flags & HAS_WORD != 0 {
        word = Some(decode_word(pod_read_unaligned(
            rest.split_off(..size_of::<WireWord>())?,
        ))?);
    }
    Some((update, word))
}

#[inline(always)]
fn decode_task(header: &Header, mut rest: &[u8]) -> Option<Task> {
    let (update, word) = decode_options(header, &mut rest)?;
    let remote = |is_source| {
        let (key, offset) = (header.key, header.offset as usize);
        decode_side(header, rest, is_source).map(|side| RemoteSide { key, offset, side })
    };
    let purposes = [
        Purpose::Bulk,
        Purpose::Small,
        Purpose::Shared,
        Purpose::CallBack,
    ];
    Some(match (header.task, word) {
        (NOTHING, None) => Task::Nothing,
        (FAREWELL, None) => Task::Farewell,
        (GREETING, None) => Task::Greeting(*purposes.get(usize::from(header.detail))?),
        (WRITE, signal) => Task::Write {
            remote: remote(false)?,
            update,
            signal,
        },
        (READ, None) => Task::Read(remote(true)?),
        (ATOMIC, Some(word)) => Task::Atomic(word),
        (RELEASE, None) => Task::Release(header.key),
        (FREE, None) => Task::Free {
            key: header.key,
            from: header.offset.try_into().ok()?,
        },
        _ => return None,
    })
}

fn decode_word(word: WireWord) -> Option<WordOp> {
    let op = AtomicOp {
        kind: AtomicKind::from_code(word.kind.try_into().ok()?)?,
        wide: word.wide != 0,
        operand: word.operand,
        expected: word.expected,
    };
    Some(WordOp {
        key: word.key,
        offset: word.offset,
        op,
    })
}

#[inline(always)]
fn decode_side(header: &Header, bytes: &[u8], is_source: bool) -> Option<Side> {
    let piece_bytes = header.row_bytes as usize;
    let rows = if header.form == LISTED {
        let total = piece_bytes.checked_mul(header.count as usize)?;
        (1..=isize::MAX as usize).contains(&total).then_some(())?;
        let offsets = bytes
            .chunks_exact(size_of::<u64>())
            .map(pod_read_unaligned)
            .collect();
        Rows::Listed {
            piece_bytes,
            offsets,
        }
    } else if bytes.is_empty() {
        Rows::Contiguous(piece_bytes)
    } else {
        let level = |WireLevel { count, stride }| Level {
            count,
            src_stride: stride,
            dst_stride: stride,
        };
        let levels = bytes
            .chunks_exact(size_of::<WireLevel>())
            .map(pod_read_unaligned)
            .map(level);
        return Some(Side::strided(
            &Plan::new(piece_bytes, levels).ok()?,
            is_source,
        ));
    };
    Some(Side { rows, is_source })
}
