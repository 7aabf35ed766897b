//! Connections that are cut, strangers at the server, and ranks of another version.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use farspan::{Compare, Error, Op};
use rustix::process::{Signal, pidfd_send_signal};

use crate::check::{self, Check, DEADLINE, announce, announced, finish_within, reported};
use crate::support::Job;

pub fn checks() -> Vec<Check> {
    let check = |name, program| Check::new(name, 2, &["tcp"], program);
    vec![
        check("cut::while_in_use", cut_in_use)
            .judged_by(|job| fails_after_cut(job, "the connection to node 0 (rank 0) failed")),
        check("cut::while_all_wait", cut_while_all_wait)
            .judged_by(|job| fails_after_cut(job, "failed: Connection reset by peer")),
        check("strangers", work_until_told).judged_by(strangers),
        check("another_version", another_version).judged_by(|job| {
            let phrases = [
                "rank 0 speaks protocol version",
                "rank 1 speaks version 999",
            ];
            job.run().assert_failed(&phrases);
        }),
    ]
}

/// Resets the connections of this process, as a firewall might.
fn cut() {
    for socket in check::tcp_sockets() {
        if !socket.is_listener().unwrap() {
            let bytes = size_of::<libc::sockaddr>() as libc::socklen_t;
            // SAFETY: a zeroed address is a valid one, `AF_UNSPEC`, which dissolves a connection.
            let result = unsafe { libc::connect(socket.as_raw_fd(), &std::mem::zeroed(), bytes) };
            assert_eq!(result, 0);
        }
    }
    println!("cut 1");
}

fn fails_after_cut(job: Job, phrase: &str) {
    let mut job = job.start();
    reported(&mut job, "cut");
    finish_within(&mut job, DEADLINE).assert_failed(&[phrase]);
}

fn cut_in_use() {
    check::run(|world| {
        let word = world.allocate::<u64>(1)?;
        if world.rank() == 1 {
            cut();
            let failed = world.get_value(word.at(0, 0)?);
            assert!(matches!(failed, Err(Error::Link { .. })), "{failed:?}");
            // Writes may have been lost, so nothing may succeed afterwards.
            world.fence_all()?;
        }
        world.wait_until(&word, 0, Compare::Eq, 1).map(drop)
    });
}

/// Had the cut swallowed a signal, nobody would ever use the connection again.
fn cut_while_all_wait() {
    check::run(|world| {
        let word = world.allocate::<u64>(1)?;
        if world.rank() == 1 {
            world.get_value(word.at(0, 0)?)?;
            cut();
        }
        world.wait_until(&word, 0, Compare::Eq, 1).map(drop)
    });
}

/// Opens new connections and checks what they carry, until rank 0 gets `SIGUSR1`.
fn work_until_told() {
    static TOLD: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: i32) {
        TOLD.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores an atomic.
    unsafe { libc::signal(libc::SIGUSR1, note as extern "C" fn(i32) as usize) };
    check::run(|world| {
        let (window, peer) = (world.allocate::<u64>(1000)?, 1 - world.rank());
        let mut listeners = check::tcp_sockets();
        listeners.retain(|socket| socket.is_listener().unwrap());
        let address = listeners[0].local_addr()?.as_socket().expect("an address");
        assert!(address.ip().is_loopback() && listeners.len() == 1);
        if world.rank() == 0 {
            println!("port {}", address.port());
        }
        let (memory, descriptors) = (check::peak_memory(), check::descriptors().len());
        announce(world)?;
        for round in 1.. {
            let (context, mut sums) = (world.new_context(), [0; 1000]);
            context.accumulate(window.at(peer, ..)?, 1, &[1; 1000])?;
            context.get(window.at(peer, ..)?, &mut sums)?;
            assert_eq!(sums, [round; 1000]);
            assert!(check::descriptors().len() < descriptors + 140);
            let mut told = [u8::from(TOLD.load(Ordering::Relaxed))];
            world.all_reduce_in_place(Op::Max, &mut told)?;
            if told == [1] {
                break;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        assert!(check::peak_memory() < memory + (8 << 20));
        Ok(())
    });
}

fn strangers(job: Job) {
    let mut job = job.start();
    let ranks = announced(&mut job);
    let port = reported(&mut job, "port")[0] as u16;
    let say = |bytes: &[u8]| {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).expect("a connection");
        stream.set_write_timeout(Some(2 * DEADLINE)).unwrap();
        // The server may hang up at any point.
        let _ = stream.write_all(bytes);
        stream
    };
    let mut garbage = vec![0; 32 << 20];
    fastrand::Rng::with_seed(1).fill(&mut garbage[..4096]);
    let (wrong_secret, absurd_lengths) = ([0; 40], [0xff; 200]);
    let mut streams: Vec<TcpStream> = (0..300).map(|_| say(&[])).collect();
    for bytes in [
        &wrong_secret,
        &absurd_lengths[..],
        &garbage,
        &garbage[..39],
        &[1],
    ] {
        drop(say(bytes));
        streams.push(say(bytes));
    }
    let started = Instant::now();
    for mut stream in streams {
        stream.set_read_timeout(Some(2 * DEADLINE)).unwrap();
        let answer = stream.read(&mut [0]).map_err(|error| error.kind());
        let dropped = matches!(answer, Ok(0) | Err(ErrorKind::ConnectionReset));
        assert!(dropped, "a stranger got {answer:?}");
    }
    assert!(started.elapsed() < 2 * DEADLINE);
    pidfd_send_signal(&ranks[0], Signal::USR1).expect("a live rank");
    job.finish().assert_passed();
}

/// Rank 1 makes the first exchange of start-up, which is the same in all versions, by itself.
fn another_version() {
    let [1, _, socket, ..] = check::place().unwrap_or_default()[..] else {
        return check::run(|_| Ok(()));
    };
    // SAFETY: the launcher has opened it, and farspan does not run in this process.
    let mut launcher = unsafe { UnixStream::from_raw_fd(socket as i32) };
    let (gather, version) = ([0_u32, 8], 999_u64);
    launcher.write_all(bytemuck::bytes_of(&gather)).unwrap();
    launcher.write_all(bytemuck::bytes_of(&version)).unwrap();
    launcher.read_exact(&mut [0; 16]).unwrap();
    let leave = [1_u32, 0];
    launcher.write_all(bytemuck::bytes_of(&leave)).unwrap();
}
