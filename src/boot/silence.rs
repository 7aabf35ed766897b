//! Telling a host that has gone silent from a process that is only slow.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use super::clock::coarse_now;

/// Notices when no packet comes from the other end of a connection.
///
/// Keep-alive probes make a live kernel send some, even for a process that is stopped or reads
/// nothing. They alone would not do, as none is sent while data is unacknowledged; and
/// `TCP_USER_TIMEOUT` would take a full receive window for a dead host.
pub(crate) struct SilenceTimer {
    limit: Duration,
    /// By [`coarse_now`].
    checked: u64,
    segments: u32,
    silence: Duration,
}

impl SilenceTimer {
    /// Checking more often than this tells nothing new.
    pub(crate) const INTERVAL: Duration = Duration::from_millis(250);

    pub(crate) fn start(socket: &impl AsFd, limit: Duration) -> io::Result<Self> {
        let gap = (limit.as_secs() / 8).max(1);
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(gap))
            .with_interval(Duration::from_secs(gap))
            .with_retries(limit.as_secs().div_ceil(gap) as u32);
        SockRef::from(socket).set_tcp_keepalive(&probes)?;
        Ok(Self {
            limit,
            checked: coarse_now(),
            segments: 0,
            silence: Duration::ZERO,
        })
    }

    /// Call while the connection makes no progress. Fails once it has been silent for too long.
    #[inline]
    pub(crate) fn check(&mut self, socket: &impl AsFd) -> io::Result<()> {
        let passed = coarse_now() - self.checked;
        if u128::from(passed) < Self::INTERVAL.as_nanos() {
            return Ok(());
        }
        self.checked += passed;
        self.count_silence(socket, Duration::from_nanos(passed))
    }

    #[cold]
    fn count_silence(&mut self, socket: &impl AsFd, passed: Duration) -> io::Result<()> {
        let Some(segments) = segments_received(socket) else {
            return Ok(());
        };
        // When both ends have stopped reading, both kernels may be silent for minutes.
        let unread = rustix::io::ioctl_fionread(socket)? > 0;
        if std::mem::replace(&mut self.segments, segments) != segments || unread {
            self.silence = Duration::ZERO;
        } else {
            // After a long gap it may be this machine that was suspended.
            self.silence += passed.min(2 * Self::INTERVAL);
        }
        if self.silence < self.limit {
            return Ok(());
        }
        let cause = format!(
            "its host has been silent for {:?} (FARSPAN_PEER_TIMEOUT)",
            self.limit
        );
        Err(io::Error::new(io::ErrorKind::TimedOut, cause))
    }
}

/// `tcpi_segs_in` of the kernel's `tcp_info`, which the C library's shorter one lacks.
fn segments_received(socket: &impl AsFd) -> Option<u32> {
    let mut info = [0_u32; 36];
    let mut bytes = size_of_val(&info) as libc::socklen_t;
    let (descriptor, into) = (socket.as_fd().as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: `into` points to `info`, and the kernel writes at most `bytes`, which is its size.
    unsafe { libc::getsockopt(descriptor, libc::SOL_TCP, libc::TCP_INFO, into, &mut bytes) };
    // TCP's own handshake is counted, so 0 means that this kernel keeps no count.
    Some(info[35]).filter(|&segments| segments != 0)
}
