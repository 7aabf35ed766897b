//! What the transports, and the tools, rely on in the control service. It ends by stopping that.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use super::{LIMIT, Ring, pattern};
use crate::boot::{Admission, Control, Lease, Service};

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
    control.on_connection(ECHO, Admission::new(1, 2), move |origin, it, permit| {
        accepting.send((origin, it, permit)).unwrap()
    });
    let (mut outgoing, lease) = connected.recv_timeout(LIMIT).expect("an outcome")?;
    assert!(outgoing.nodelay()? && lease == Lease::Short);
    let unread = outgoing.read(&mut [0]).map_err(|cause| cause.kind());
    assert_eq!(unread, Err(io::ErrorKind::WouldBlock));
    outgoing.write_all(b"first")?;
    let (origin, mut incoming, permit) = accepted.recv_timeout(LIMIT).expect("a connection");
    let mut first = [0; 5];
    incoming.set_nonblocking(false)?;
    incoming.read_exact(&mut first)?;
    assert_eq!((origin, &first), (ring.previous, b"first"));

    // A second connection is refused, and tried again, until the first has given up its place.
    let (connecting, connected) = mpsc::channel();
    control.connect(ring.next, ECHO, move |it| connecting.send(it).unwrap());
    assert!(connected.recv_timeout(Duration::from_millis(50)).is_err());
    ring.barrier();
    drop(permit);
    connected.recv_timeout(LIMIT).expect("an outcome")?;
    accepted.recv_timeout(LIMIT).expect("a connection");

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
