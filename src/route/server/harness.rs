//! Runs any bytes through either half of a connection, and compares the outcome with a model. The
//! seeded test in `fuzz.rs` and the `protocol` target in `fuzz/` share it.
//!
//! The only allocation lies between inaccessible pages, so a request that gets past the checks
//! wrongly ends the program.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use rustix::mm::{MprotectFlags, mprotect};

use super::framing::Framing;
use super::protocol::{MAX_UNANSWERED_BYTES, Received, Refusal, RemoteSide, Task, WordOp, reply};
use super::requester::Requester;
use super::responder::Responder;
use crate::Options;
use crate::memory::{Contents, Key, Segment, Span, lock};
use crate::progress::{Engine, Source, Watched};
use crate::route::Runtime;
use crate::route::region::{Payload, Region, Rows, Side};
use crate::route::request::Request;
use crate::transport::{Endpoint, Interest, MessageEndpoint, Readiness};

/// The allocation's length: whole pages of any size.
pub(super) const LEN: usize = 128 << 10;
/// A get may ask for the same bytes almost without end, so the other end takes only this many.
const MOST_SENT: usize = 2 * LEN;

/// A length from 0 to 120 KiB, with as many short ones as long ones.
fn length(code: u8) -> usize {
    (8 + usize::from(code % 8)) << (code / 8 % 18) >> 4
}

/// The other end. It sends `input` and takes the output in portions, and then closes.
struct Script {
    input: Vec<u8>,
    position: usize,
    output: Arc<Mutex<Vec<u8>>>,
    cuts: [u8; 4],
    calls: usize,
}

impl Script {
    /// Portions grow, so that the shortest ones do not make a long stream slow.
    fn portion(&mut self, most: usize) -> usize {
        self.calls += 1;
        most.min(length(self.cuts[self.calls % self.cuts.len()]) + (self.calls / 16).pow(2))
    }
}

impl Endpoint for Script {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        Ok(Readiness::Poll)
    }
}

impl MessageEndpoint for Script {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        let part = parts[usize::from(parts[0].len() == 0)];
        let (len, mut output) = (self.portion(part.len()), lock(&self.output));
        let start = output.len();
        output.append(&mut vec![0; len.min(MOST_SENT - start)]);
        Ok(Span::from(&mut output[start..]).copy_from(part))
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        if self.position == self.input.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let len = self.portion(self.input.len() - self.position);
        let len = into.copy_from(self.input[self.position..][..len].into());
        self.position += len;
        Ok(len)
    }
}

/// Takes steps until one fails, and returns its error.
fn run(framing: &mut Framing, mut step: impl FnMut(&mut Framing) -> io::Result<()>) -> io::Error {
    let step = |_| {
        framing.end_step(LEN);
        step(framing).and_then(|()| framing.flush()).err()
    };
    (0..100_000).find_map(step).expect("the connection ends")
}

/// A job of one rank, with the allocation that requests may name.
pub struct ProtocolHarness {
    runtime: Arc<Runtime>,
    engine: Arc<Engine>,
    target: Segment,
    /// What the allocation holds before each connection.
    initial: Vec<u8>,
}

impl ProtocolHarness {
    /// Starts the job, which lasts as long as the value.
    pub fn start() -> Self {
        let options = Options::default().ranks(1);
        let runtime = Runtime::start(crate::boot::join(&options).unwrap(), options).unwrap();
        let mut heap = lock(&runtime.heap);
        let [before, target] = [8 * LEN, LEN].map(|bytes| {
            let allocation = heap.allocate(bytes, Contents::LazyZero, u32::MAX);
            allocation.expect("room")
        });
        heap.free(before.key.slot);
        let end = target.offset + LEN;
        for range in [before.offset..target.offset, end..heap.arena_bytes()] {
            let start = runtime.arena.base().wrapping_add(range.start);
            // SAFETY: nothing lies in these parts of the arena.
            unsafe { mprotect(start.cast(), range.len(), MprotectFlags::empty()) }.unwrap();
        }
        drop(heap);
        Self {
            engine: Engine::start(runtime.boot.clone(), None, || ()).unwrap(),
            runtime,
            target,
            initial: (0..LEN).map(|at| (at % 251) as u8).collect(),
        }
    }

    pub(super) fn key(&self) -> Key {
        self.target.key
    }

    /// Also returns what will have been sent.
    fn connect(&self, input: &[u8], cuts: [u8; 4]) -> (Framing, Arc<Mutex<Vec<u8>>>) {
        let output = Arc::<Mutex<_>>::default();
        let script = Box::new(Script {
            input: input.to_vec(),
            position: 0,
            output: output.clone(),
            cuts,
            calls: 0,
        });
        let link = Watched::new(
            script as Box<dyn MessageEndpoint>,
            Source::new(&self.engine),
        );
        (Framing::new(link, Arc::default(), LEN), output)
    }

    /// Serves the requests in `input`, which `cuts` divides, and returns how the connection ended.
    pub fn check_requests(&mut self, input: &[u8], cuts: [u8; 4]) -> io::Error {
        let arena = &self.runtime.arena;
        // SAFETY: the allocation is live and has `LEN` bytes, and `&mut self` is the only way to it.
        let window = unsafe { Span::new(arena.base().add(self.target.offset), LEN, true) };
        window.copy_from(self.initial[..].into());

        let (mut framing, output) = self.connect(input, cuts);
        let mut responder = Responder::new(arena.clone(), Arc::default(), None);
        let mut can_reply = cuts.map(|cut| cut % 4 != 0).into_iter().cycle();
        let end = run(&mut framing, |framing| {
            responder.take_request(framing, can_reply.next() == Some(true))?;
            responder.send_replies(framing)
        });
        run(&mut framing, |framing| {
            let has_more = responder.has_replies() || !framing.outbox.bytes().is_empty();
            match has_more && lock(&output).len() < MOST_SENT {
                true => responder.send_replies(framing),
                false => Err(io::ErrorKind::BrokenPipe.into()),
            }
        });

        let mut found = vec![0; LEN];
        Span::from(&mut found[..]).copy_from(window);
        let mut model = Model {
            key: self.key(),
            window: self.initial.clone(),
            found: &found,
            replies: Vec::new(),
            has_written: false,
            asked_bytes: 0,
        };
        let expected = model.serve(input).err();
        let refusal = end.get_ref().and_then(|it| it.downcast_ref()).copied();
        // Whether so many requests are too many depends on how fast their replies were taken.
        if model.asked_bytes >= MAX_UNANSWERED_BYTES && refusal == Some(Refusal::Malformed) {
            return end;
        }
        assert_eq!(refusal, expected, "{end}");
        assert!(model.window == found, "the allocation has other bytes");
        let output = lock(&output);
        model.replies.truncate(MOST_SENT);
        assert_eq!(output.len(), model.replies.len());
        // A get that waits for room to reply may see the writes that come after it.
        assert!(model.has_written || *output == model.replies);
        end
    }

    /// Posts a get for each of `gets`, which stand for lengths, and takes `input` as the replies.
    pub fn check_replies(&self, gets: &[u8], input: &[u8], cuts: [u8; 4]) {
        let mut buffers: Vec<_> = gets.iter().map(|&code| vec![0; length(code)]).collect();
        let (mut framing, mut requester) = (self.connect(input, cuts).0, Requester::default());
        for (number, buffer) in (1..).zip(&mut buffers) {
            let (key, offset, rows) = (self.key(), 0, Rows::Contiguous(buffer.len()));
            let is_source = true;
            let side = Side { rows, is_source };
            // SAFETY: nothing else uses the buffer until the requester has been dropped.
            let local = Payload::InPlace(unsafe { Region::of((&mut buffer[..]).into(), false) });
            let mut request = Request::new(Task::Read(RemoteSide { key, offset, side }), local);
            request.number = number;
            assert!(requester.post(&mut framing, &mut request).unwrap());
        }
        let end = run(&mut framing, |framing| {
            requester.take_reply(framing).map(drop)
        });
        let applied = requester.completion().applied;
        drop(requester);

        let (mut rest, mut answered) = (input, 0);
        let is_refusal = |reply: &[u8]| reply.get(1).is_some_and(|&code| code != 0);
        for buffer in &buffers {
            let start = reply(buffer.len()).len();
            if is_refusal(rest) || rest.len() < start + buffer.len() {
                break;
            }
            assert!(rest[start..].starts_with(buffer));
            (rest, answered) = (&rest[start + buffer.len()..], answered + 1);
        }
        assert_eq!(applied, answered as u64);
        let is_unasked = answered == gets.len() && rest.len() >= reply(0).len();
        let is_closed = end.kind() == io::ErrorKind::UnexpectedEof;
        assert_eq!(is_closed, !is_refusal(rest) && !is_unasked, "{end}");
    }
}

impl Drop for ProtocolHarness {
    fn drop(&mut self) {
        self.engine.stop();
    }
}

/// A server that has all its input at once, and checks bounds in integers too wide to overflow.
struct Model<'a> {
    key: Key,
    window: Vec<u8>,
    /// The real server's allocation in the end. The model does no arithmetic on elements, so it
    /// takes the bytes that an accumulate or an atomic may change from here.
    found: &'a [u8],
    replies: Vec<u8>,
    has_written: bool,
    /// The length of the headers that want a reply.
    asked_bytes: usize,
}

impl Model<'_> {
    fn serve(&mut self, mut input: &[u8]) -> Result<(), Refusal> {
        while let Some(request) = Task::decode(input)? {
            assert_survives_encoding(&request);
            input = &input[request.header_bytes..];
            let mut fetched = Vec::new();
            match &request.task {
                Task::Nothing | Task::Farewell => {}
                Task::Greeting(_) => continue,
                Task::Release(key) => fetched.push(self.find(*key).map(|()| 0)?),
                // The allocation always has holders left.
                Task::Free { .. } => return Err(Refusal::NoAllocation),
                Task::Atomic(word) => {
                    fetched.resize(word.op.bytes(), 0);
                    self.accept_any(self.word(word)?);
                }
                Task::Read(remote) => {
                    let rows = self.rows(remote, [1, 1])?;
                    let wanted = request.flags.wants_reply && request.flags.fetches;
                    let room = MOST_SENT.saturating_sub(self.replies.len());
                    for row in rows.take_while(|_| wanted) {
                        fetched.extend_from_slice(&self.window[row]);
                        if fetched.len() >= room {
                            break;
                        }
                    }
                }
                Task::Write {
                    remote,
                    update,
                    signal,
                } => {
                    let word = signal.as_ref().map(|word| self.word(word)).transpose()?;
                    let element = update.map(|update| update.element());
                    let units = element.map_or([1, 1], |it| [it.bytes(), it.alignment()]);
                    let is_whole = remote.side.bytes() <= input.len();
                    for row in self.rows(remote, units)? {
                        let Some(bytes) = input.split_off(..row.len()) else {
                            self.accept_any(row.start..row.start + input.len());
                            return Ok(());
                        };
                        self.window[row.clone()].copy_from_slice(bytes);
                        self.has_written = true;
                        if update.is_some() || !is_whole {
                            self.accept_any(row);
                        }
                    }
                    word.into_iter().for_each(|word| self.accept_any(word));
                }
            }
            if request.flags.wants_reply {
                self.asked_bytes += request.header_bytes;
                fetched.truncate(usize::from(request.flags.fetches) * MOST_SENT);
                let promised = match &request.task {
                    Task::Read(remote) if request.flags.fetches => remote.side.bytes(),
                    _ => fetched.len(),
                };
                self.replies.extend_from_slice(reply(promised));
                self.replies.append(&mut fetched);
            }
        }
        Ok(())
    }

    fn accept_any(&mut self, bytes: Range<usize>) {
        self.has_written = true;
        self.window[bytes.clone()].copy_from_slice(&self.found[bytes]);
    }

    fn find(&self, key: Key) -> Result<(), Refusal> {
        (key == self.key).then_some(()).ok_or(Refusal::NoAllocation)
    }

    fn word(&self, &WordOp { key, offset, op }: &WordOp) -> Result<Range<usize>, Refusal> {
        self.find(key)?;
        match offset < LEN && offset.is_multiple_of(op.bytes()) {
            true => Ok(offset..offset + op.bytes()),
            false => Err(Refusal::OutOfBounds),
        }
    }

    /// The rows of `remote` in order, if they are in bounds and hold whole, aligned elements.
    fn rows(
        &self,
        RemoteSide { key, offset, side }: &RemoteSide,
        [element_bytes, alignment]: [usize; 2],
    ) -> Result<impl Iterator<Item = Range<usize>> + use<>, Refusal> {
        self.find(*key)?;
        let (row_bytes, starts, levels): (_, &[usize], &[_]) = match &side.rows {
            Rows::Contiguous(bytes) => (*bytes, &[0], &[]),
            Rows::Strided(plan) => (plan.row_bytes(), &[0], plan.levels()),
            Rows::Listed {
                piece_bytes,
                offsets,
            } => (*piece_bytes, offsets, &[]),
        };
        let offset = *offset as i128;
        let starts = Vec::from_iter(starts.iter().map(|&start| offset + start as i128));
        let levels = Vec::from_iter(levels.iter().map(|level| {
            let stride = [level.dst_stride, level.src_stride][usize::from(side.is_source)];
            (level.count as i128, stride as i128)
        }));
        let reaches = levels.iter().map(|(count, stride)| (count - 1) * stride);
        let below: i128 = reaches.clone().map(|reach| reach.min(0)).sum();
        let above = reaches.map(|reach| reach.max(0)).sum::<i128>() + row_bytes as i128;
        let mut steps = (levels.iter().map(|level| &level.1)).chain(&starts);
        let is_valid = (starts.iter()).all(|at| at + below >= 0 && at + above <= LEN as i128)
            && steps.all(|step| step % alignment as i128 == 0 && offset % alignment as i128 == 0)
            && row_bytes.is_multiple_of(element_bytes);
        if row_bytes > 0 && !is_valid {
            return Err(Refusal::OutOfBounds);
        }
        let rows = side.bytes().checked_div(row_bytes).unwrap_or(0);
        Ok((0..rows).map(move |row| {
            let (mut start, mut rest) = (starts[row % starts.len()], row as i128);
            for (count, stride) in &levels {
                (start, rest) = (start + rest % count * stride, rest / count);
            }
            start as usize..start as usize + row_bytes
        }))
    }
}

/// Checks that what the decoder gave comes back unchanged from the encoder and the decoder.
fn assert_survives_encoding(request: &Received) {
    let encode = |request: &Received| {
        let mut bytes = Vec::new();
        let write = |part: &[u8]| bytes.extend_from_slice(part);
        (request.task).encode(request.flags, write);
        bytes
    };
    let bytes = encode(request);
    let again = Task::decode(&bytes).unwrap().expect("a whole request");
    assert_eq!(
        [again.header_bytes, again.task.encoded_bytes()],
        [bytes.len(); 2]
    );
    assert_eq!(encode(&again), bytes);
}
