//! A second implementation of the control service's handshake and of the data server's protocol.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use hmac_sha256::HMAC;

pub type Secret = [u8; 32];

/// The listener's last byte of a handshake.
pub const REFUSED: u8 = 0;
pub const SHORT_LEASE: u8 = 3;

/// The origin, target and service, and a nonce of each end.
type Transcript = [u8; 48];

fn proof(step: u8, said: &Transcript, secret: &Secret) -> [u8; 32] {
    HMAC::mac([&[step][..], said].concat(), secret)
}

pub fn read<const BYTES: usize>(mut from: &TcpStream) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    from.read_exact(&mut bytes).map(|()| bytes)
}

/// Connects as `origin` to rank 0 at `port`, and returns the socket and the verdict.
pub fn dial(port: u16, origin: u32, secret: &Secret) -> io::Result<(TcpStream, u8)> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_nodelay(true)?;
    let mut said = [0; 48];
    said[..4].copy_from_slice(&origin.to_ne_bytes());
    said[8..11].copy_from_slice(b"tcp");
    fastrand::fill(&mut said[16..32]);
    socket.write_all(&[&said[..], &proof(1, &said, secret)].concat())?;
    let said = read(&socket)?;
    assert_eq!(read(&socket)?, proof(2, &said, secret));
    socket.write_all(&proof(3, &said, secret))?;
    let [verdict] = read(&socket)?;
    Ok((socket, verdict))
}

/// Answers a handshake up to its verdict, and returns the rank that it is meant for.
pub fn answer(mut socket: &TcpStream, secret: &Secret) -> io::Result<u32> {
    socket.set_nodelay(true)?;
    let mut said: Transcript = read(socket)?;
    assert_eq!(read(socket)?, proof(1, &said, secret));
    fastrand::fill(&mut said[32..]);
    socket.write_all(&[&said[..], &proof(2, &said, secret)].concat())?;
    assert_eq!(read(socket)?, proof(3, &said, secret));
    Ok(bytemuck::pod_read_unaligned(&said[4..8]))
}

const WANTS_REPLY: u8 = 1;
const HAS_UPDATE: u8 = 2;
const HAS_WORD: u8 = 4;
const FETCHES: u8 = 8;

/// Requests on the `u64`s of the allocation that has a key, one after the other.
pub struct Requests {
    key: u64,
    pub bytes: Vec<u8>,
}

impl Requests {
    pub fn new(key: u64) -> Self {
        let bytes = Vec::new();
        Self { key, bytes }
    }

    fn push(&mut self, [task, flags, detail]: [u8; 3], at: usize, len: usize, rest: &[u64]) {
        let first = u64::from_ne_bytes([task, flags, detail, 0, 0, 0, 0, 0]);
        let header = [first, self.key, 8 * at as u64, 8 * len as u64];
        self.bytes.extend(bytemuck::cast_slice(&header));
        self.bytes.extend(bytemuck::cast_slice(rest));
    }

    pub fn greet(&mut self) {
        self.push([5, 0, 1], 0, 0, &[]);
    }

    pub fn put(&mut self, at: usize, value: u64) {
        self.push([1, 0, 0], at, 1, &[value]);
    }

    pub fn accumulate(&mut self, at: usize, len: usize, value: u64) {
        let code = farspan::raw::ElementType::U64.code();
        let scale_and_values = [vec![1, 0], vec![value; len]].concat();
        self.push([1, HAS_UPDATE, code], at, len, &scale_and_values);
    }

    pub fn get(&mut self, at: usize, len: usize) {
        self.push([2, WANTS_REPLY | FETCHES, 0], at, len, &[]);
    }

    pub fn fetch_increment(&mut self, at: usize) {
        let wide_add = bytemuck::cast([farspan::raw::AtomicKind::Add as u32, 1]);
        let word = [wide_add, self.key, 8 * at as u64, 1, 0];
        self.push([3, HAS_WORD | WANTS_REPLY | FETCHES, 0], 0, 0, &word);
    }

    pub fn farewell(&mut self) {
        self.push([7, WANTS_REPLY, 0], 0, 0, &[]);
    }
}

/// The next reply, which has `len` words.
pub fn reply(mut from: &TcpStream, len: usize) -> io::Result<Vec<u64>> {
    let start = if 8 * len < 16 << 10 { 1 } else { 8 };
    let mut words = vec![0_u64; start + len];
    from.read_exact(bytemuck::cast_slice_mut(&mut words))?;
    assert_eq!(words[0].to_ne_bytes(), [0xff, 0, 0, 0, 0, 0, 0, 0]);
    Ok(words.split_off(start))
}
