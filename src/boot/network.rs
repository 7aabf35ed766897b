//! TCP between hosts: where to listen, and telling a silent host from a slow process.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::Topology;
use crate::{Error, Options, Result};

/// A non-blocking listener that the other nodes can reach, its address as IPv6 or as IPv4 mapped
/// into it, and its port.
pub(crate) fn listen(
    topology: &Topology,
    options: &Options,
    backlog: i32,
) -> Result<(Socket, [u8; 16], u32)> {
    let address = if topology.one_network {
        Ipv4Addr::LOCALHOST.into()
    } else {
        outward_address(options)?
    };
    let open = || {
        let address = SocketAddr::new(address, 0);
        let kind = Type::STREAM.nonblocking();
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        socket.bind(&address.into())?;
        socket.listen(backlog)?;
        let bound = socket.local_addr()?.as_socket();
        Ok::<_, io::Error>((socket, bound.map_or(0, |bound| bound.port())))
    };
    let (socket, port) = open().map_err(Error::starting(&format!("listening on {address}")))?;
    let address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    Ok((socket, address.octets(), port.into()))
}

/// The address of the chosen interface; else of one for InfiniBand, of the default route's, or of
/// the first that leads anywhere.
pub fn outward_address(options: &Options) -> Result<IpAddr> {
    let mut interfaces =
        if_addrs::get_if_addrs().map_err(Error::starting("listing network interfaces"))?;
    interfaces.retain(|interface| !interface.is_loopback() && interface.is_oper_up());
    interfaces.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    let default = routes.lines().find_map(|route| {
        route
            .split_once("\t00000000\t")
            .filter(|(name, _)| !name.contains('\t'))
    });
    interfaces.sort_by_key(|interface| {
        let is_default = default.is_some_and(|(name, _)| name == interface.name);
        (
            !interface.name.starts_with("ib"),
            !is_default,
            interface.ip().is_ipv6(),
        )
    });
    let wanted = options.interface.as_ref();
    let chosen = interfaces
        .iter()
        .find(|interface| wanted.is_none_or(|name| *name == interface.name));
    chosen.map(if_addrs::Interface::ip).ok_or_else(|| {
        let names: Vec<String> = interfaces
            .iter()
            .map(|interface| format!("{} ({})", interface.name, interface.ip()))
            .collect();
        match wanted {
            Some(name) => Error::Setting {
                name: "FARSPAN_INTERFACE",
                value: name.clone(),
                expected: format!("one of {}", names.join(", ")),
            },
            None => {
                Error::Start("the job spans hosts, but no network interface here is up".to_owned())
            }
        }
    })
}

/// Connects to what `listen` returned.
pub(crate) fn connect(address: [u8; 16], port: u32, patience: Duration) -> io::Result<Socket> {
    let address = SocketAddr::new(Ipv6Addr::from(address).to_canonical(), port as u16);
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.connect_timeout(&address.into(), patience)?;
        Ok(socket)
    };
    open().map_err(|cause: io::Error| {
        let hint = match rustix::io::Errno::from_io_error(&cause) {
            Some(rustix::io::Errno::MFILE) => "see `ulimit -n`",
            _ => "FARSPAN_INTERFACE picks the network",
        };
        io::Error::other(format!("cannot reach {address}: {cause} ({hint})"))
    })
}

/// Notices when no packet comes from the other end of a connection.
///
/// Keep-alive probes make a live kernel send some, even for a process that is stopped or reads
/// nothing. They alone would not do, as none is sent while data is unacknowledged; and
/// `TCP_USER_TIMEOUT` would take a full receive window for a dead host.
pub(crate) struct Pulse {
    limit: Duration,
    looked: Instant,
    segments: u32,
    silence: Duration,
}

impl Pulse {
    /// How often it is worth a look.
    pub(super) const INTERVAL: Duration = Duration::from_millis(250);

    pub(crate) fn start(socket: &Socket, limit: Duration) -> io::Result<Self> {
        let gap = (limit.as_secs() / 8).max(1);
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(gap))
            .with_interval(Duration::from_secs(gap))
            .with_retries(limit.as_secs().div_ceil(gap) as u32);
        socket.set_tcp_keepalive(&probes)?;
        Ok(Self {
            limit,
            looked: Instant::now(),
            segments: 0,
            silence: Duration::ZERO,
        })
    }

    /// Call while the connection makes no progress. Fails once it has been silent for too long.
    pub(crate) fn check(&mut self, socket: &Socket) -> io::Result<()> {
        let passed = self.looked.elapsed();
        if passed < Self::INTERVAL {
            return Ok(());
        }
        self.looked += passed;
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
fn segments_received(socket: &Socket) -> Option<u32> {
    let mut info = [0_u32; 36];
    let mut bytes = size_of_val(&info) as libc::socklen_t;
    let (descriptor, into) = (socket.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `bytes`.
    unsafe { libc::getsockopt(descriptor, libc::SOL_TCP, libc::TCP_INFO, into, &mut bytes) };
    // The handshake counts, so 0 means that the system does not.
    Some(info[35]).filter(|&segments| segments != 0)
}
