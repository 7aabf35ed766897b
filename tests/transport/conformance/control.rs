//! What the transports, and the tools, rely on in the control service. It ends by stopping that.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc;

use super::{LIMIT, Ring, pattern};
use crate::boot::{Control, Service};

const ECHO: Service = Service::named("echo");
const UNSERVED: Service = Service::named("unserved");

pub(super) fn run(ring: Ring, control: &Control) -> io::Result<()> {
    let (sender, answers) = mpsc::channel();
    let call = |rank, service, message| {
        let sender = sender.clone();
        control.call(rank, service, message, move |it| sender.send(it).unwrap());
    };
    let answer = || answers.recv_timeout(LIMIT).expect("an outcome");

    // Calls and a connection are under way before their handlers are set.
    let lengths = [0, 1, 8 << 20, 100];
    for len in lengths {
        call(ring.next, ECHO, pattern(len, len));
    }
    let (connecting, connected) = mpsc::channel();
    control.connect(ring.next, ECHO, move |it| connecting.send(it).unwrap());
    let mut outgoing = connected.recv_timeout(LIMIT).expect("an outcome")?;
    assert!(outgoing.nodelay()?);
    let unread = outgoing.read(&mut [0]).map_err(|cause| cause.kind());
    assert_eq!(unread, Err(io::ErrorKind::WouldBlock));
    outgoing.write_all(b"first")?;
    ring.barrier();

    let calls = AtomicU8::new(0);
    control.on_call(ECHO, move |origin, message| {
        let number = calls.fetch_add(1, Ordering::Relaxed);
        [message, &[origin as u8, number]].concat()
    });
    for (number, len) in (0..).zip(lengths) {
        assert!(answer()? == [pattern(len, len), vec![ring.rank as u8, number]].concat());
    }
    ring.barrier();
    call(ring.rank, ECHO, vec![9]);
    assert_eq!(answer()?, [9, ring.rank as u8, 4]);

    let (accepting, accepted) = mpsc::channel();
    control.on_connection(ECHO, move |origin, it| {
        accepting.send((origin, it)).unwrap()
    });
    let (origin, mut incoming) = accepted.recv_timeout(LIMIT).expect("a connection");
    let mut first = [0; 5];
    incoming.set_nonblocking(false)?;
    incoming.read_exact(&mut first)?;
    assert_eq!((origin, &first), (ring.previous, b"first"));

    call(ring.next, UNSERVED, vec![1]);
    ring.barrier();
    control.stop();
    assert!(answers.try_recv().expect("an outcome").is_err());
    call(ring.next, ECHO, vec![1]);
    assert!(answers.try_recv().expect("an outcome").is_err());
    let handler = accepted.try_recv().map(drop);
    assert_eq!(handler, Err(mpsc::TryRecvError::Disconnected));
    Ok(())
}
