//! Ranks 1 and 2 take turns at the only connection that rank 0 may accept.

use std::io;
use std::sync::Arc;
use std::task::Waker;

use super::messages::End;
use super::{Ring, Sleep};
use crate::Link;
use crate::boot::Lease;
use crate::transport::{DirectEndpoint, Endpoint, Interest, MessageEndpoint, Transports};

/// The connections of `take_turns` that get a lease.
const TURNS: usize = 3;

pub(super) fn run(ring: Ring, transports: &Transports) -> io::Result<()> {
    let messages = &*transports.messages;
    let sleep = &Sleep::new(messages.capabilities().can_sleep);
    std::thread::scope(|scope| {
        // A connection that was dropped before its lease may show too, but it has no byte.
        let serve = || {
            let mut served = 0;
            while ring.rank == 0 && served < TURNS {
                let (_, mut end) = End::accept_any(messages).expect("a connection");
                let closed = loop {
                    match end.receive(1) {
                        Ok(_) => served += 1,
                        Err(cause) => break cause,
                    }
                };
                assert_eq!(closed.kind(), io::ErrorKind::UnexpectedEof);
            }
        };
        scope.spawn(serve);
        let send = |it: &mut (dyn MessageEndpoint + 'static)| {
            Ok(it.send([[1][..].into(), [][..].into()])? == 1 && it.flush()?)
        };
        take_turns(ring, sleep, |waker| messages.connect(0, waker), send)
    })?;
    // The direct endpoints of the other transports are no connections.
    let direct = transports.direct.as_ref();
    let Some(direct) = direct.filter(|it| it.capabilities().link == Link::Verbs) else {
        return Ok(());
    };
    let has_limits = |it: &mut (dyn DirectEndpoint + 'static)| Ok(it.limits()?.is_some());
    take_turns(
        ring,
        sleep,
        |waker| direct.connect_direct(0, waker),
        has_limits,
    )
}

/// `step` moves an endpoint along, and says whether it is connected.
fn take_turns<E: Endpoint + ?Sized>(
    ring: Ring,
    sleep: &Arc<Sleep>,
    connect: impl Fn(Waker) -> io::Result<Box<E>>,
    step: impl Fn(&mut E) -> io::Result<bool>,
) -> io::Result<()> {
    let connect_on = |rank| {
        (ring.rank == rank)
            .then(|| connect(sleep.waker()))
            .transpose()
    };
    let await_lease = |endpoint: &mut Option<Box<E>>| -> io::Result<()> {
        if let Some(endpoint) = endpoint.as_deref_mut() {
            sleep.until(endpoint, Interest::ReadWrite, |it| {
                Ok(step(it)?.then_some(()))
            })?;
            assert_eq!(endpoint.lease(), Some(Lease::Short));
        }
        ring.barrier();
        Ok(())
    };
    let retire = |endpoint: Option<Box<E>>| endpoint.into_iter().for_each(|mut it| it.retire());

    let mut first = connect_on(1)?;
    await_lease(&mut first)?;
    // An endpoint that gives up while it is refused leaves nothing behind.
    drop(connect_on(2)?);
    let mut second = connect_on(2)?;
    if let Some(refused) = second.as_deref_mut() {
        for _ in 0..200 {
            assert!(!step(refused)? && refused.lease().is_none());
            Sleep::briefly();
        }
    }
    ring.barrier();
    retire(first);
    await_lease(&mut second)?;
    // Nor does one that is not retired, or one whose lease is on its way.
    drop(second);
    for _ in 0..10 {
        let _abandoned = connect_on(1)?;
        Sleep::briefly();
    }
    let mut third = connect_on(1)?;
    await_lease(&mut third)?;
    retire(third);
    ring.barrier();
    Ok(())
}
