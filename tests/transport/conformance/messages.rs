//! Ordered, reliable streams of bytes.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;

use super::{LIMIT, Ring, Sleep, pattern};
use crate::Link;
use crate::transport::{Interest, MessageEndpoint, Transport};

pub(super) fn run(ring: Ring, transport: &dyn Transport) -> io::Result<()> {
    let cases = [
        bytes_arrive_in_order_both_ways,
        connections_stay_apart,
        an_accepted_endpoint_may_send_and_close_first,
        a_full_endpoint_refuses_and_recovers,
        flushed_bytes_outlive_their_endpoint,
    ];
    for case in cases {
        case(ring, transport)?;
        ring.barrier();
    }
    Ok(())
}

/// An endpoint with blocking calls.
pub(super) struct End {
    endpoint: Box<dyn MessageEndpoint>,
    sleep: Arc<Sleep>,
}

impl End {
    fn connect(ring: Ring, transport: &dyn Transport) -> io::Result<Self> {
        let sleep = Sleep::new(transport.capabilities().can_sleep);
        let endpoint = transport.connect(ring.next, sleep.waker())?;
        Ok(Self { endpoint, sleep })
    }

    fn accept(ring: Ring, transport: &dyn Transport) -> io::Result<Self> {
        let (origin, end) = Self::accept_any(transport)?;
        assert_eq!(origin, ring.previous);
        Ok(end)
    }

    pub(super) fn accept_any(transport: &dyn Transport) -> io::Result<(usize, Self)> {
        let (sleep, started) = (
            Sleep::new(transport.capabilities().can_sleep),
            Instant::now(),
        );
        loop {
            match transport.accept(&sleep.waker())? {
                Some((origin, endpoint)) => return Ok((origin, Self { endpoint, sleep })),
                None if sleep.can_sleep => sleep.until_woken(None),
                None => Sleep::briefly(),
            }
            assert!(started.elapsed() < LIMIT, "no connection came");
        }
    }

    /// Sends `bytes` as pairs of parts of random lengths, of which one may be empty, and flushes.
    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let (mut rng, endpoint) = (Rng::with_seed(bytes.len() as u64), &mut *self.endpoint);
        while !bytes.is_empty() {
            let most = bytes.len().min(1 << rng.u8(..19));
            let mut offered = bytes[..rng.usize(1..=most)].to_vec();
            let (first, second) = offered.split_at(rng.usize(..=offered.len()));
            let taken = self.sleep.until(endpoint, Interest::ReadWrite, |it| {
                Ok(Some(it.send([first.into(), second.into()])?).filter(|&taken| taken > 0))
            })?;
            assert!(taken <= offered.len());
            // The transport must not read the parts after the call.
            offered.fill(0);
            std::hint::black_box(offered);
            bytes = &bytes[taken..];
        }
        // An endpoint knows by itself what its own unsent bytes wait for.
        (self.sleep).until(endpoint, Interest::Read, |it| Ok(it.flush()?.then_some(())))
    }

    /// Receives `len` bytes, into buffers of random lengths.
    pub(super) fn receive(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let (mut rng, mut bytes, mut filled) = (Rng::with_seed(1), vec![0; len], 0);
        while filled < len {
            let most = (len - filled).min(1 << rng.u8(..19));
            let into = &mut bytes[filled..][..rng.usize(1..=most)];
            let count = self
                .sleep
                .until(&mut *self.endpoint, Interest::Read, |it| {
                    Ok(Some(it.receive((&mut *into).into())?).filter(|&count| count > 0))
                })?;
            assert!(count <= into.len());
            filled += count;
        }
        Ok(bytes)
    }
}

/// Runs this rank's two parts at the same time. Their endpoints last until both are done.
fn both<A, B: Send>(
    origin: impl FnOnce() -> io::Result<A>,
    target: impl FnOnce() -> io::Result<B> + Send,
) -> io::Result<(A, B)> {
    std::thread::scope(|scope| {
        let target = scope.spawn(|| target().expect("the target's part"));
        let origin = origin().expect("the origin's part");
        Ok((origin, target.join().expect("the target's part")))
    })
}

fn bytes_arrive_in_order_both_ways(ring: Ring, transport: &dyn Transport) -> io::Result<()> {
    let lengths = [1, 2, 63, 4096, 65_537, 1 << 20, 1];
    let origin = || {
        let mut end = End::connect(ring, transport)?;
        for len in lengths {
            end.send(&pattern(len + ring.rank, len))?;
            assert!(end.receive(len)? == pattern(2 * len + ring.next, len));
        }
        Ok(end)
    };
    let target = || {
        let mut end = End::accept(ring, transport)?;
        for len in lengths {
            assert!(end.receive(len)? == pattern(len + ring.previous, len));
            end.send(&pattern(2 * len + ring.rank, len))?;
        }
        Ok(end)
    };
    both(origin, target).map(|_ends| ring.barrier())
}

fn connections_stay_apart(ring: Ring, transport: &dyn Transport) -> io::Result<()> {
    let origin = || {
        let ends = (0..4).map(|_| End::connect(ring, transport));
        let mut ends = ends.collect::<io::Result<Vec<End>>>()?;
        for _ in 0..3 {
            for (number, end) in (0..).zip(&mut ends) {
                end.send(&[number; 100])?;
            }
        }
        Ok(ends)
    };
    let target = || {
        let ends = (0..4).map(|_| End::accept(ring, transport));
        let mut ends = ends.collect::<io::Result<Vec<End>>>()?;
        // A flush may last until the peer reads, so all four are read at the same time.
        let mut received: Vec<_> = std::thread::scope(|scope| {
            let readers = ends.iter_mut().map(|end| scope.spawn(|| end.receive(300)));
            let readers = Vec::from_iter(readers).into_iter();
            (readers.map(|it| it.join().expect("a reader"))).collect::<io::Result<_>>()
        })?;
        received.sort_unstable();
        assert_eq!(received, [0, 1, 2, 3].map(|number| [number; 300]));
        Ok(ends)
    };
    both(origin, target).map(|_ends| ring.barrier())
}

/// The transports without connections learn of a stream only from its first bytes.
fn an_accepted_endpoint_may_send_and_close_first(
    ring: Ring,
    transport: &dyn Transport,
) -> io::Result<()> {
    if transport.capabilities().link != Link::Verbs {
        return Ok(());
    }
    let origin = || {
        let mut end = End::connect(ring, transport)?;
        assert_eq!(end.receive(5)?, b"first");
        let closed = end.receive(1).map_err(|cause| cause.kind());
        assert_eq!(closed, Err(io::ErrorKind::UnexpectedEof));
        Ok(())
    };
    both(origin, || End::accept(ring, transport)?.send(b"first")).map(drop)
}

/// Opens a connection to the next rank, and accepts one from the previous.
fn connected(ring: Ring, transport: &dyn Transport) -> io::Result<(End, End)> {
    let origin = || End::connect(ring, transport).and_then(|mut it| it.send(&[7]).map(|()| it));
    let target = || End::accept(ring, transport).and_then(|mut it| it.receive(1).map(|_| it));
    both(origin, target)
}

/// No rank reads until all have been refused, so a `send` that waited would hang the job.
fn a_full_endpoint_refuses_and_recovers(ring: Ring, transport: &dyn Transport) -> io::Result<()> {
    const BLOCK: usize = 1 << 16;
    let (mut outgoing, mut incoming) = connected(ring, transport)?;
    let (block, mut sent, mut refusals) = (pattern(3, BLOCK), 0, 0);
    while refusals < 20 {
        let (before, rest) = block.split_at(sent % BLOCK);
        let taken = outgoing.endpoint.send([rest.into(), before.into()])?;
        (sent, refusals) = (sent + taken, if taken == 0 { refusals + 1 } else { 0 });
        assert!(sent < 256 << 20, "it buffers without a bound");
    }
    let expected = ring.boot.gather(sent).expect("a gather")[ring.previous];
    // The unread bytes must not keep the buffers that all verbs connections share.
    if transport.capabilities().link == Link::Verbs {
        let (mut other, mut others_target) = connected(ring, transport)?;
        let (_, bytes) = both(|| other.send(&block), || others_target.receive(BLOCK))?;
        assert!(bytes == block);
        ring.barrier();
    }
    let target = || {
        let bytes = incoming.receive(expected)?;
        assert!(bytes.chunks(BLOCK).all(|it| block.starts_with(it)));
        assert_eq!(incoming.receive(3)?, b"end");
        Ok(())
    };
    both(|| outgoing.send(b"end"), target).map(|_| ring.barrier())
}

fn flushed_bytes_outlive_their_endpoint(ring: Ring, transport: &dyn Transport) -> io::Result<()> {
    let (mut outgoing, mut incoming) = connected(ring, transport)?;
    let origin = move || outgoing.send(&pattern(4, 1000));
    let target = || {
        assert!(incoming.receive(1000)? == pattern(4, 1000));
        // The other transports cannot always tell that a connection was closed.
        if matches!(transport.capabilities().link, Link::Tcp | Link::Verbs) {
            let closed = incoming.receive(1).map_err(|cause| cause.kind());
            assert_eq!(closed, Err(io::ErrorKind::UnexpectedEof));
        }
        Ok(())
    };
    both(origin, target).map(|_| ring.barrier())
}
