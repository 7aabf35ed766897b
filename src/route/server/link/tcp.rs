//! The TCP link.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use super::{Alarm, Bytes, Endpoint, Listener, Pipe, Want};
use crate::boot::Topology;
use crate::{Error, Options, Result};

const CONNECT_TIME: Duration = Duration::from_secs(60);

struct TcpPipe(Socket);

impl TcpPipe {
    fn boxed(socket: Socket) -> io::Result<Box<dyn Pipe>> {
        socket.set_tcp_nodelay(true)?;
        Ok(Box::new(Self(socket)))
    }
}

/// The count that a socket call returned, or 0 if it should be tried later.
fn transferred(result: isize) -> io::Result<usize> {
    usize::try_from(result).or_else(|_| match io::Error::last_os_error() {
        error
            if matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            ) =>
        {
            Ok(0)
        }
        error => Err(error),
    })
}

impl Pipe for TcpPipe {
    unsafe fn send(&mut self, parts: [Bytes; 2]) -> io::Result<usize> {
        let mut parts = parts.map(|part| libc::iovec {
            iov_base: part.start.cast(),
            iov_len: part.len,
        });
        // SAFETY: a zeroed message header is an empty one, and the caller vouches for the parts.
        transferred(unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(
                self.0.as_raw_fd(),
                &message,
                libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            )
        })
    }

    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize> {
        // SAFETY: the caller vouches for the memory.
        match unsafe {
            libc::recv(
                self.0.as_raw_fd(),
                into.start.cast(),
                into.len,
                libc::MSG_DONTWAIT,
            )
        } {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other end closed it",
            )),
            result => transferred(result),
        }
    }

    fn alarm(&mut self, want: Want) -> io::Result<Alarm> {
        Ok(Alarm::On(self.0.as_raw_fd(), want))
    }
}

impl Drop for TcpPipe {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

struct TcpListener(Socket);

impl Listener for TcpListener {
    fn accept(&mut self) -> io::Result<Option<Box<dyn Pipe>>> {
        let scarce = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM].map(Some);
        match self.0.accept() {
            Ok((socket, _)) => Ok(TcpPipe::boxed(socket).ok()),
            Err(error) if scarce.contains(&error.raw_os_error()) => Err(error),
            // Nobody is there, or the connection has failed already.
            Err(_) => Ok(None),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

pub(super) fn listen(
    topology: &Topology,
    options: &Options,
    mut endpoint: Endpoint,
) -> Result<(Box<dyn Listener>, Endpoint)> {
    let address = if topology.one_network {
        Ipv4Addr::LOCALHOST.into()
    } else {
        outward_address(options)?
    };
    let open = || {
        let address = SocketAddr::new(address, 0);
        let socket = Socket::new(
            Domain::for_address(address),
            Type::STREAM.nonblocking(),
            None,
        )?;
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        let port = socket
            .local_addr()?
            .as_socket()
            .map_or(0, |bound| bound.port());
        Ok::<_, io::Error>((socket, port))
    };
    let (socket, port) = open().map_err(Error::starting(&format!("listening on {address}")))?;
    endpoint.port = port.into();
    endpoint.address = match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    Ok((Box::new(TcpListener(socket)), endpoint))
}

/// The address of the chosen interface; else of one for InfiniBand, of the default route's, or of
/// the first that leads anywhere.
fn outward_address(options: &Options) -> Result<IpAddr> {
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

pub(super) fn connect(endpoint: &Endpoint) -> io::Result<Box<dyn Pipe>> {
    let address = SocketAddr::new(
        Ipv6Addr::from(endpoint.address).to_canonical(),
        endpoint.port as u16,
    );
    let open = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.connect_timeout(&address.into(), CONNECT_TIME)?;
        TcpPipe::boxed(socket)
    };
    open().map_err(|cause| {
        io::Error::other(format!(
            "cannot reach {address}: {cause} (FARSPAN_INTERFACE picks the network)"
        ))
    })
}
