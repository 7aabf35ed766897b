//! TCP between hosts: the listeners that the control service has not yet replaced.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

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
        super::offered_addresses(options)?[0]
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

/// Connects to what `listen` returned.
pub(crate) fn connect(address: [u8; 16], port: u32, patience: Duration) -> io::Result<Socket> {
    let address = SocketAddr::new(Ipv6Addr::from(address).to_canonical(), port as u16);
    let open = || {
        super::prepare_descriptors();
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
