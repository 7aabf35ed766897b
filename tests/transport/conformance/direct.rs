//! Direct reads and writes, and the order that a transport declares for them.

use std::io;
use std::sync::Arc;

use super::{Ring, Sleep, pattern};
use crate::memory::{Arena, Contents, Heap, Key, Span};
use crate::transport::{
    DirectCapabilities, DirectEndpoint, Interest, Limits, Need, Piece, Transport, Verb, Work,
};

const LEN: usize = 256 << 10;
const ROUNDS: usize = 200;

/// Calls `before_refusal` at the last moment at which nothing may have failed.
pub(super) fn run(
    ring: Ring,
    transport: &dyn Transport,
    arena: &Arc<Arena>,
    before_refusal: &dyn Fn(),
) -> io::Result<()> {
    let mut heap = Heap::new(arena.clone(), 0, ring.boot.size());
    let mut allocate = || heap.allocate(LEN, Contents::Zero, 1).expect("memory").key;
    let [exposed, local] = [allocate(), allocate()];
    let [own, local] = [exposed, local].map(|key| arena.span(key).expect("a live allocation"));
    let expose = |open| transport.expose(exposed, open)?.recv().expect("an outcome");
    expose(true)?;
    let registration = transport.register(local, Need::Essential)?;

    let sleep = Sleep::new(transport.capabilities().can_sleep);
    let mut endpoint = transport.connect_direct(ring.next, sleep.waker())?;
    let mut origin = DirectOrigin {
        limits: sleep.until(&mut *endpoint, Interest::Read, |it| it.limits())?,
        declared: transport.capabilities().direct.expect("a direct transport"),
        allocation: ring.boot.gather(exposed).expect("a gather")[ring.next],
        key: registration.key(),
        posted: 0,
        endpoint,
        sleep,
        local,
        own,
        ring,
    };
    origin.pieces_land_where_they_should()?;
    origin.inline_memory_is_free_after_a_flush()?;
    origin.a_long_burst_completes()?;
    let strays = [
        origin.writes_out_of_order()?,
        origin.reads_that_miss_writes()?,
        origin.invisible_completions()?,
    ];
    let promised = [
        origin.declared.places_in_order,
        origin.declared.orders_read_after_write,
        origin.declared.completion_is_visible,
    ];
    // The hostile transport is of use only if it takes every liberty that it declares.
    let is_hostile = std::env::var_os("FARSPAN_TEST_HOSTILE").is_some();
    let kept = |(&count, promised)| {
        if promised {
            count == 0
        } else {
            count > 0 || !is_hostile
        }
    };
    assert!(
        strays.iter().zip(promised).all(kept),
        "{strays:?}, {promised:?}"
    );

    ring.barrier();
    expose(false)?;
    before_refusal();
    origin.a_closed_allocation_is_refused();
    Ok(())
}

struct DirectOrigin<'a> {
    ring: Ring<'a>,
    endpoint: Box<dyn DirectEndpoint>,
    sleep: Arc<Sleep>,
    limits: Limits,
    declared: DirectCapabilities,
    /// The next rank's exposed allocation, and this rank's.
    allocation: Key,
    own: Span<'static>,
    /// Registered memory, and its key.
    local: Span<'static>,
    key: u64,
    posted: u64,
}

fn load(memory: Span) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    Span::from(&mut bytes[..]).copy_from(memory);
    bytes
}

impl DirectOrigin<'_> {
    /// Each of `pieces` is a start and a length in the local memory.
    fn post(&mut self, verb: Verb, pieces: &[(usize, usize)], offset: usize) -> io::Result<()> {
        let piece = |&(start, len)| Piece {
            memory: self.local.slice(start..start + len),
            key: if verb == Verb::InlineWrite {
                0
            } else {
                self.key
            },
        };
        let work = Work {
            verb,
            local: &pieces.iter().map(piece).collect::<Vec<_>>(),
            allocation: self.allocation,
            offset,
        };
        self.posted += 1;
        (self.sleep).until(&mut *self.endpoint, Interest::ReadWrite, |it| {
            if it.post(work)? {
                return Ok(Some(()));
            }
            it.flush()?;
            it.poll()?;
            Ok(it.post(work)?.then_some(()))
        })
    }

    fn complete(&mut self) -> io::Result<()> {
        self.endpoint.flush()?;
        let (posted, mut last) = (self.posted, 0);
        self.sleep.until(&mut *self.endpoint, Interest::Read, |it| {
            let completed = it.poll()?;
            assert!((last..=posted).contains(&completed));
            last = completed;
            Ok((completed == posted).then_some(()))
        })
    }

    /// Returns once all writes so far are in the target's memory, whatever is declared.
    fn fence(&mut self) -> io::Result<()> {
        self.complete()?;
        self.post(Verb::Read, &[(LEN - 1, 1)], LEN - 1)?;
        self.complete()
    }

    /// Collective. What the previous rank has written so far.
    fn written(&mut self) -> io::Result<Vec<u8>> {
        self.fence()?;
        self.ring.barrier();
        let bytes = load(self.own);
        self.ring.barrier();
        Ok(bytes)
    }

    fn pieces_land_where_they_should(&mut self) -> io::Result<()> {
        let (mut expected, limits) = (vec![0; LEN], self.limits);
        let spaced = |count: usize, len: usize| -> Vec<_> {
            let len = len.min(limits.work_bytes / count).min(LEN / 2 / count);
            (0..count).map(|at| (1 + at * (len + 3), len)).collect()
        };
        let gather = |from: &[u8], pieces: &[(usize, usize)]| {
            let piece = |&(start, len)| from[start..][..len].to_vec();
            pieces.iter().map(piece).collect::<Vec<Vec<u8>>>().concat()
        };
        for (seed, len) in [1, 7, 4097, LEN].into_iter().enumerate() {
            // All ranks write the same, but their limits may differ.
            let source = pattern(seed, LEN);
            let pieces = spaced(limits.write_pieces, len);
            self.local.copy_from(source[..].into());
            self.post(Verb::Write, &pieces, 5)?;
            let shapes = self.ring.boot.gather([pieces.len(), pieces[0].1]);
            let [count, theirs] = shapes.expect("a gather")[self.ring.previous];
            let theirs: Vec<_> = (0..count)
                .map(|at| (1 + at * (theirs + 3), theirs))
                .collect();
            let arriving = gather(&source, &theirs);
            expected[5..][..arriving.len()].copy_from_slice(&arriving);
            assert!(self.written()? == expected);

            let sent = gather(&source, &pieces);
            let count = limits.read_pieces.min(sent.len());
            let pieces = spaced(count, sent.len() / count);
            self.local.copy_from(vec![0; LEN][..].into());
            self.post(Verb::Read, &pieces, 5)?;
            self.complete()?;
            let (mut image, mut rest) = (vec![0; LEN], &sent[..]);
            for (start, len) in pieces {
                image[start..][..len].copy_from_slice(rest.split_off(..len).expect("enough"));
            }
            assert!(load(self.local) == image);
        }
        Ok(())
    }

    fn inline_memory_is_free_after_a_flush(&mut self) -> io::Result<()> {
        let len = self.limits.inline_bytes;
        if len > 0 {
            self.local.copy_from(pattern(9, len)[..].into());
            self.post(Verb::InlineWrite, &[(0, len)], 0)?;
            self.endpoint.flush()?;
            self.local.copy_from(vec![0; len][..].into());
        }
        let theirs = self.ring.boot.gather(len).expect("a gather")[self.ring.previous];
        assert!(self.written()?.starts_with(&pattern(9, theirs)));
        Ok(())
    }

    /// It is longer than any queue.
    fn a_long_burst_completes(&mut self) -> io::Result<()> {
        let source = pattern(10, 2000);
        self.local.copy_from(source[..].into());
        (0..2000).try_for_each(|at| self.post(Verb::Write, &[(at, 1)], at))?;
        assert!(self.written()?.starts_with(&source));
        Ok(())
    }

    /// Makes each local byte its own offset, and clears the first bytes of the target.
    fn reset(&mut self) -> io::Result<()> {
        self.local.copy_from([0; 256][..].into());
        self.post(Verb::Write, &[(0, 256)], 0)?;
        self.fence()?;
        self.local
            .copy_from((0..=255).collect::<Vec<u8>>()[..].into());
        Ok(())
    }

    fn writes_out_of_order(&mut self) -> io::Result<usize> {
        self.reset()?;
        for at in 0..ROUNDS {
            self.post(Verb::Write, &[(1, 1)], at)?;
            self.post(Verb::Write, &[(2, 1)], at)?;
        }
        Ok(self.written()?[..ROUNDS]
            .iter()
            .filter(|&&it| it != 2)
            .count())
    }

    fn reads_that_miss_writes(&mut self) -> io::Result<usize> {
        self.reset()?;
        for at in 0..ROUNDS {
            self.post(Verb::Write, &[(3, 1)], at)?;
            self.post(Verb::Read, &[(1000 + at, 1)], at)?;
        }
        self.fence()?;
        let read = load(self.local.slice(1000..1000 + ROUNDS));
        Ok(read.iter().filter(|&&it| it != 3).count())
    }

    fn invisible_completions(&mut self) -> io::Result<usize> {
        self.reset()?;
        let mut missing = 0;
        for at in 0..ROUNDS / 2 {
            self.post(Verb::Write, &[(4, 1)], at)?;
            self.complete()?;
            self.ring.barrier();
            missing += usize::from(load(self.own.slice(at..=at)) != [4]);
        }
        self.fence()?;
        let all = self.ring.boot.gather(missing).expect("a gather");
        Ok(all.iter().sum())
    }

    fn a_closed_allocation_is_refused(mut self) {
        self.ring.barrier();
        let before = load(self.own);
        self.ring.barrier();
        let outcome = self.post(Verb::Write, &[(200, 8)], 0);
        assert!(outcome.and_then(|()| self.fence()).is_err());
        self.ring.barrier();
        assert!(load(self.own) == before);
    }
}
