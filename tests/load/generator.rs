//! The process that plays every rank of the other nodes.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use crate::wire::{self, Requests, Secret};

/// How often each rank connects.
pub const ROUNDS: usize = 2;
/// The ranks that are dialling or sending at any moment. Others hold their connections, idle.
const ACTIVE_RANKS: usize = 512;
/// What a long lease allows.
const IDLE_TIME: Duration = Duration::from_secs(2);

// A part of the window, in words: a counter, sums, constants, and a stamp of each rank that uses it.
pub const COUNTER: usize = 0;
pub const SUMS: usize = 1;
pub const CONSTANTS: usize = SUMS + LONG;
pub const STAMPS: usize = CONSTANTS + LONG;
/// One rank in 61 moves twice what a connection's buffer holds, each way.
pub const LONG: usize = 16 << 10;

pub fn transfer_len(rank: usize) -> usize {
    if rank.is_multiple_of(61) { LONG } else { 8 }
}

pub fn stamp(rank: usize, round: usize) -> u64 {
    (rank * round) as u64
}

/// What the real node tells the generator first.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Job {
    pub secret: Secret,
    pub port: usize,
    pub ranks: usize,
    pub node_ranks: usize,
}

impl Job {
    /// A listener that is flooded may hang up.
    fn dial(&self, rank: usize) -> (TcpStream, u8) {
        let dial = || wire::dial(self.port as u16, rank as u32, &self.secret);
        (1..16)
            .fold(dial(), |last, _| last.or_else(|_| dial()))
            .expect("a connection")
    }

    /// Passes what the real node sends to another node's leader back to it, as that leader's. In a
    /// barrier or a search for maxima, that is just what a node like it would send.
    fn reflect(&self, mut from: TcpStream) -> io::Result<()> {
        let leader = wire::answer(&from, &self.secret)?;
        let (mut back, verdict) = self.dial(leader as usize);
        from.write_all(&[verdict])?;
        let mut ends = (from.try_clone()?, back.try_clone()?);
        thread::spawn(move || io::copy(&mut ends.1, &mut ends.0));
        let copied = io::copy(&mut from, &mut back);
        back.shutdown(std::net::Shutdown::Both)
            .and(copied)
            .map(drop)
    }
}

struct Load {
    job: Job,
    /// Of each real rank's part.
    keys: Vec<u64>,
    /// Ranks without a connection, each with its next round.
    ready: Mutex<VecDeque<(usize, usize)>>,
    /// Those that have one, and until when.
    idle: Mutex<VecDeque<(Instant, usize, usize, TcpStream)>>,
    unfinished: AtomicUsize,
    refusals: AtomicUsize,
    tickets: Mutex<Vec<u64>>,
}

impl Load {
    /// One round of a rank. Its last put is confirmed only by its farewell, and its next round's
    /// first get must see it.
    fn visit(&self, rank: usize, round: usize) -> io::Result<()> {
        let (mut socket, verdict) = self.job.dial(rank);
        if verdict == wire::REFUSED {
            self.refusals.fetch_add(1, Relaxed);
            self.ready.lock().unwrap().push_back((rank, round));
            thread::sleep(Duration::from_millis(fastrand::u64(..100)));
            return Ok(());
        }
        let (own, len) = (STAMPS + rank / self.job.node_ranks, transfer_len(rank));
        let mut counter = Requests::new(self.keys[0]);
        counter.greet();
        counter.fetch_increment(COUNTER);
        let mut part = Requests::new(self.keys[rank % self.job.node_ranks]);
        part.accumulate(SUMS, len, rank as u64);
        part.get(own, 1);
        part.get(CONSTANTS, len);
        socket.write_all(&[counter.bytes, std::mem::take(&mut part.bytes)].concat())?;
        let ticket = wire::reply(&socket, 1)?;
        self.tickets.lock().unwrap().extend(ticket);
        assert_eq!(wire::reply(&socket, 1)?, [stamp(rank, round)]);
        assert!(wire::reply(&socket, len)?.into_iter().eq(0..len as u64));
        part.put(own, stamp(rank, round + 1));
        socket.write_all(&part.bytes)?;
        if verdict == wire::SHORT_LEASE {
            return self.retire(rank, round, socket);
        }
        let held = (Instant::now() + IDLE_TIME, rank, round, socket);
        self.idle.lock().unwrap().push_back(held);
        Ok(())
    }

    fn retire(&self, rank: usize, round: usize, mut socket: TcpStream) -> io::Result<()> {
        let mut requests = Requests::new(0);
        requests.farewell();
        socket.write_all(&requests.bytes)?;
        wire::reply(&socket, 0)?;
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        match round + 1 {
            ROUNDS => _ = self.unfinished.fetch_sub(1, Relaxed),
            next => self.ready.lock().unwrap().push_back((rank, next)),
        }
        Ok(())
    }

    fn work(&self) -> io::Result<()> {
        while self.unfinished.load(Relaxed) > 0 {
            let expired = (self.idle.lock().unwrap()).pop_front_if(|it| it.0 < Instant::now());
            if let Some((_, rank, round, socket)) = expired {
                self.retire(rank, round, socket)?;
                continue;
            }
            let next = self.ready.lock().unwrap().pop_front();
            match next {
                Some((rank, round)) => self.visit(rank, round)?,
                None => thread::sleep(Duration::from_millis(100)),
            }
        }
        Ok(())
    }
}

/// Tells its port on stdout, and reads a [`Job`] and then the keys from stdin. When the load is
/// over it writes a line, and goes on reflecting until stdin is closed.
pub fn main() -> io::Result<()> {
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default_hook(panic);
        std::process::exit(1);
    }));
    let mut descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    descriptors.current = descriptors.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, descriptors)?;

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    println!("{}", listener.local_addr()?.port());
    let mut job = Job::zeroed();
    io::stdin().read_exact(bytemuck::bytes_of_mut(&mut job))?;
    thread::spawn(move || {
        for socket in listener.incoming() {
            // The real node reports a connection that fails.
            thread::spawn(move || job.reflect(socket?));
        }
    });

    let mut keys = vec![0; job.node_ranks];
    io::stdin().read_exact(bytemuck::cast_slice_mut(&mut keys))?;
    let (ranks, started) = (job.node_ranks..job.ranks, Instant::now());
    let load = Load {
        job,
        keys,
        ready: Mutex::new(ranks.clone().map(|rank| (rank, 0)).collect()),
        idle: Mutex::default(),
        unfinished: ranks.len().into(),
        refusals: 0.into(),
        tickets: Mutex::default(),
    };
    thread::scope(|threads| {
        for _ in 0..ACTIVE_RANKS {
            threads.spawn(|| load.work().expect("no connection fails"));
        }
    });
    let (mut tickets, visits) = (load.tickets.into_inner().unwrap(), ROUNDS * ranks.len());
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..visits as u64));
    println!(
        "{visits} connections and {} refusals in {:.1?}",
        load.refusals.into_inner(),
        started.elapsed()
    );
    io::stdin().read_to_end(&mut Vec::new()).map(drop)
}
