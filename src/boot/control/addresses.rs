//! Which addresses a node offers, its listeners, and every rank's record of all of them.

use std::cmp::Reverse;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use if_addrs::{IfAddr, Interface};
use socket2::{Domain, Socket, Type};

use crate::boot::{Boot, Topology, prepare_descriptors};
use crate::{Error, Options, Result};

/// An address of a node. All zeros is no address.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct NodeAddress {
    /// IPv6, or IPv4 mapped into it.
    octets: [u8; 16],
    /// How many of the last bits number the hosts of its subnet.
    host_bits: u8,
}

impl NodeAddress {
    fn new(address: IpAddr, prefix: u8) -> Self {
        let (address, bits) = match address {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), 32_u8),
            IpAddr::V6(address) => (address, 128),
        };
        Self {
            octets: address.octets(),
            host_bits: bits.saturating_sub(prefix),
        }
    }

    pub(super) fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }

    /// Equal for the addresses of one subnet.
    pub(super) fn subnet(self) -> u128 {
        u128::from_be_bytes(self.octets).unbounded_shr(self.host_bits.into())
    }
}

/// This host's addresses that others may be able to reach, the fastest interface first.
fn interfaces(options: &Options) -> Result<Vec<Interface>> {
    let mut all =
        if_addrs::get_if_addrs().map_err(Error::starting("listing network interfaces"))?;
    all.retain(|interface| !interface.is_loopback() && interface.is_oper_up());
    all.retain(|interface| interface.ip().is_ipv4() || !interface.is_link_local());
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    all.sort_by_cached_key(|interface| {
        let name = &interface.name;
        let speed = std::fs::read_to_string(format!("/sys/class/net/{name}/speed"));
        (
            // InfiniBand and Slingshot do not always report a speed.
            !(name.starts_with("ib") || name.starts_with("hsn")),
            Reverse(speed.ok().and_then(|text| text.trim().parse::<u32>().ok())),
            !routes.contains(&format!("\n{name}\t00000000\t")),
            interface.ip().is_ipv6(),
        )
    });
    let is_wanted = |it: &Interface| options.interface.iter().all(|name| *name == it.name);
    let (wanted, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_wanted);
    let describe = |other: &Interface| format!("{} ({})", other.name, other.ip());
    match &options.interface {
        _ if !wanted.is_empty() => Ok(wanted),
        Some(name) => Err(Error::Setting {
            name: "FARSPAN_INTERFACE",
            value: name.clone(),
            expected: format!(
                "one of {}",
                others.iter().map(describe).collect::<Vec<_>>().join(", ")
            ),
        }),
        None => Err(Error::Start(
            "the job spans hosts, but no network interface here is up".to_owned(),
        )),
    }
}

/// The addresses that this host offers to the other hosts of a job, in the order of preference.
pub fn offered_addresses(options: &Options) -> Result<Vec<IpAddr>> {
    Ok(interfaces(options)?.iter().map(Interface::ip).collect())
}

/// How this rank can be reached.
#[derive(Default)]
pub(super) struct Offer {
    addresses: Vec<NodeAddress>,
    pub(super) listener: Option<TcpListener>,
}

/// Finds this node's addresses and, if `listens`, opens a non-blocking listener on them.
pub(super) fn listen(topology: &Topology, options: &Options, listens: bool) -> Result<Offer> {
    prepare_descriptors();
    let address = |interface: Interface| match interface.addr {
        IfAddr::V4(address) => NodeAddress::new(address.ip.into(), address.prefixlen),
        IfAddr::V6(address) => NodeAddress::new(address.ip.into(), address.prefixlen),
    };
    let addresses: Vec<NodeAddress> = match topology.one_network {
        true => vec![NodeAddress::new(Ipv4Addr::LOCALHOST.into(), 8)],
        false => interfaces(options)?.into_iter().map(address).collect(),
    };
    let ip = match &addresses[..] {
        [only] => only.ip(),
        all if all.iter().all(|one| one.ip().is_ipv4()) => Ipv4Addr::UNSPECIFIED.into(),
        _ => Ipv6Addr::UNSPECIFIED.into(),
    };
    let listener = listens.then(|| bind_in_range(ip, options)).transpose()?;
    Ok(Offer {
        addresses,
        listener,
    })
}

fn bind_in_range(ip: IpAddr, options: &Options) -> Result<TcpListener> {
    let ports = options.ports.clone().unwrap_or(0..=0);
    let taken =
        |bound: &io::Result<_>| matches!(bound, Err(e) if e.kind() == io::ErrorKind::AddrInUse);
    let mut attempts = ports.clone().map(|port| bind(SocketAddr::new(ip, port)));
    let bound = attempts.find(|bound| !taken(bound)).unwrap_or_else(|| {
        let cause = "every port is in use, and each listening rank of a host needs one";
        Err(io::Error::other(cause))
    });
    let range = format!(" with FARSPAN_PORTS={}-{}", ports.start(), ports.end());
    let range = if options.ports.is_some() { &range } else { "" };
    bound.map_err(Error::starting(&format!("listening on {ip}{range}")))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let kind = Type::STREAM.nonblocking();
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // The closed connections of an earlier job would otherwise hold a fixed port for a minute.
    socket.set_reuse_address(address.port() != 0)?;
    socket.bind(&address.into())?;
    // The kernel holds the connections for a rank that is stopped, so it gets the longest queue.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Where every rank listens.
#[derive(Default)]
pub(super) struct AddressBook {
    node_of: Arc<[u32]>,
    /// By rank, or 0 if it does not listen.
    ports: Vec<u16>,
    /// By node, in the order that the node prefers.
    nodes: Vec<Vec<NodeAddress>>,
}

impl AddressBook {
    /// Collective.
    pub(super) fn gather(
        boot: &(dyn Boot + 'static),
        topology: &Topology,
        offer: &Offer,
    ) -> Result<Self> {
        // The ranks of a node have the same addresses, so each sends only its share of the list.
        let share = offer.addresses.len().div_ceil(topology.neighbours().len());
        let bound = offer.listener.as_ref().and_then(|it| it.local_addr().ok());
        let all = boot.gather([bound.map_or(0, |bound| bound.port()), share as u16])?;
        let share = all.iter().fold(1, |most, one| most.max(one[1].into()));

        let skipped = share * topology.local_index(topology.rank);
        let mut mine: Vec<_> = offer.addresses.iter().copied().skip(skipped).collect();
        mine.resize(share, NodeAddress::zeroed());
        let mut shares = vec![NodeAddress::zeroed(); share * boot.size()];
        boot.all_gather(
            bytemuck::cast_slice(&mine),
            bytemuck::cast_slice_mut(&mut shares),
        )?;

        let mut nodes = vec![Vec::new(); topology.nodes.len()];
        for (&node, share) in topology.node_of.iter().zip(shares.chunks(share)) {
            nodes[node as usize].extend(share.iter().filter(|&&it| it != NodeAddress::zeroed()));
        }
        nodes.iter_mut().for_each(Vec::shrink_to_fit);
        Ok(Self {
            node_of: topology.node_of.clone(),
            ports: all.iter().map(|one| one[0]).collect(),
            nodes,
        })
    }

    pub(super) fn port(&self, rank: usize) -> Option<u16> {
        Some(*self.ports.get(rank)?).filter(|&port| port != 0)
    }

    pub(super) fn node(&self, rank: usize) -> usize {
        self.node_of[rank] as usize
    }

    pub(super) fn addresses(&self, rank: usize) -> &[NodeAddress] {
        &self.nodes[self.node(rank)]
    }

    pub(super) fn offers(&self, rank: usize, ip: IpAddr) -> bool {
        self.addresses(rank)
            .iter()
            .any(|it| it.ip() == ip.to_canonical())
    }
}
