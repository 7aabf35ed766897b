//! Choosing the device, port, GID and partition to use.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::device::Device;
use super::{nearness, sys};
use crate::{Error, Options, Result};

/// The bit of a partition key that marks a full member. Two limited members cannot communicate.
const FULL_MEMBER: u16 = 0x8000;
/// NVIDIA (two numbers), Intel's Ethernet, Broadcom and Chelsio.
const ADAPTER_VENDORS: [u32; 5] = [0x02c9, 0x15b3, 0x8086, 0x14e4, 0x1425];

/// An active port of an open device, and what the settings ask of its packets.
#[derive(Clone)]
pub(super) struct Port {
    pub(super) device: Arc<Device>,
    pub(super) device_name: String,
    pub(super) number: u8,
    pub(super) attributes: sys::ibv_port_attr,
    pub(super) gid: Gid,
    pub(super) partition_index: u16,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
}

#[derive(Clone, Copy)]
pub(super) struct Gid {
    pub(super) index: u8,
    pub(super) bytes: [u8; 16],
    is_roce_v2: bool,
}

impl Gid {
    /// Greater for a RoCE address that reaches further. Only version 2 crosses routers.
    fn reach(&self) -> (bool, bool, bool) {
        let address = Ipv6Addr::from(self.bytes);
        let v4 = address.to_ipv4_mapped();
        let link_local = v4.map_or(address.is_unicast_link_local(), |v4| v4.is_link_local());
        (!link_local, self.is_roce_v2, v4.is_some())
    }
}

/// Why a rank has no port.
pub(super) struct NoPort {
    pub(super) has_device: bool,
    pub(super) cause: String,
}

/// The usable ports of this host, and this rank's choices among those that its settings allow.
pub(super) struct Ports {
    pub(super) all: Vec<Port>,
    pub(super) nearest: Port,
    /// The best one wherever the rank runs, so that the ranks of equal nodes all choose alike.
    pub(super) common: Port,
}

impl Ports {
    /// Only a setting that names nothing is an error. Ranks take equal ports in turn, by their
    /// `local_index`.
    pub(super) fn find(options: &Options, local_index: usize) -> Result<Result<Self, NoPort>> {
        let none = |has_device, cause| Ok(Err(NoPort { has_device, cause }));
        let mut devices = match Device::open_all() {
            Ok(devices) if !devices.is_empty() => devices,
            Ok(_) => {
                let cause = "there is no RDMA device; `ibv_devinfo` must list one, which needs its \
                             kernel driver, its libibverbs provider and /dev/infiniband";
                return none(false, cause.to_owned());
            }
            Err(cause) => {
                let remedy = "install the package libibverbs1 or rdma-core";
                return none(
                    false,
                    format!("there is no RDMA device without libibverbs ({cause}); {remedy}"),
                );
            }
        };
        // Sorted, so that equal nodes choose alike.
        devices.sort_by(|one, other| one.0.cmp(&other.0));
        let wanted = options.rdma_device.as_deref();
        let (mut all, mut allowed) = (Vec::new(), Vec::new());
        let (mut faults, mut labels) = (Vec::new(), Vec::new());
        for (name, device) in devices {
            let ports = device.as_ref().map_or(1, |it| it.attributes.phys_port_cnt);
            let device = device.map(Arc::new);
            for number in 1..=ports {
                let label = format!("{name}:{number}");
                let port = match &device {
                    Ok(device) => Port::new(device, &name, number, options)
                        .map_err(|fault| format!("{label}: {fault}")),
                    Err(fault) => Err(format!("{name}: {fault}")),
                };
                all.extend(port.clone());
                if wanted.is_none_or(|wanted| wanted == name || wanted == label) {
                    match port {
                        Ok(port) => allowed.push(port),
                        Err(fault) => faults.push(fault),
                    }
                }
                labels.push(label);
            }
        }
        keep_best(&mut allowed, Port::reach);
        let Some(common) = allowed.iter().min_by_key(|it| Reverse(it.rate())).cloned() else {
            return match faults.is_empty() {
                true => Err(Error::Setting {
                    name: "FARSPAN_RDMA_DEVICE",
                    value: wanted.unwrap_or_default().to_owned(),
                    expected: format!("one of {}", labels.join(", ")),
                }),
                false => none(true, faults.join("; ")),
            };
        };
        // A much slower port is most often for management or storage, however near it is.
        allowed.retain(|port| 2 * port.rate() >= common.rate());
        keep_best(&mut allowed, |port| {
            (nearness::of(&port.device.folder), port.rate())
        });
        Ok(Ok(Self {
            all,
            nearest: allowed.swap_remove(local_index % allowed.len()),
            common,
        }))
    }
}

/// Keeps the ports whose `merit` is the greatest.
fn keep_best<M: Ord>(ports: &mut Vec<Port>, merit: impl Fn(&Port) -> M) {
    if ports.len() > 1 {
        let merits: Vec<M> = ports.iter().map(merit).collect();
        let (best, mut each) = (merits.iter().max(), merits.iter());
        ports.retain(|_| each.next() == best);
    }
}

impl Port {
    fn new(device: &Arc<Device>, name: &str, number: u8, options: &Options) -> io::Result<Self> {
        let attributes = device.query_port(number)?;
        if attributes.state != sys::IBV_PORT_ACTIVE {
            return Err(io::Error::other(
                "the port is not active (see `ibv_devinfo`)",
            ));
        }
        let gid_at = |index| {
            let (bytes, kind) = device.query_gid(number, index)?;
            let path = (device.folder).join(format!("ports/{number}/gid_attrs/types/{index}"));
            let is_roce_v2 = match kind {
                Some(kind) => kind == sys::IBV_GID_TYPE_ROCE_V2,
                None => std::fs::read(path).is_ok_and(|kind| kind.starts_with(b"RoCE v2")),
            };
            Some(Gid {
                index,
                bytes,
                is_roce_v2,
            })
        };
        let mut gids = (0..=u8::MAX)
            .take(attributes.gid_tbl_len as usize)
            .filter_map(gid_at);
        let wanted = options.rdma_gid_index;
        let gid = match wanted {
            Some(index) => gid_at(index),
            None if is_roce(&attributes) => gids.min_by_key(|gid| Reverse(gid.reach())),
            None => gids.next(),
        };
        let gid = gid.ok_or_else(|| {
            io::Error::other(match wanted {
                Some(index) => format!(
                    "it has no GID {index} (FARSPAN_RDMA_GID_INDEX; `ibv_devinfo -v` lists them)"
                ),
                None => "it has no GID; give its network interface an address".to_owned(),
            })
        })?;
        let partitions = (0..attributes.pkey_tbl_len).map(|at| device.query_partition(number, at));
        let find = |key| find_partition(&partitions.collect::<Vec<_>>(), key);
        Ok(Self {
            partition_index: options.rdma_pkey.map_or(Ok(0), find)?,
            service_level: options.rdma_sl.unwrap_or(0),
            traffic_class: options.rdma_traffic_class.unwrap_or(0),
            device: device.clone(),
            device_name: name.to_owned(),
            number,
            attributes,
            gid,
        })
    }

    /// Whether packets to the port with `gid` must be addressed by GID, and not just by LID.
    pub(super) fn needs_global_header(&self, gid: &[u8; 16]) -> bool {
        let is_required = self.attributes.flags & sys::IBV_QPF_GRH_REQUIRED != 0;
        let other_subnet = gid[..8] != self.gid.bytes[..8];
        is_roce(&self.attributes) || other_subnet || is_required
    }

    /// Whether the device is known to serve reads and writes by itself. For Soft-RoCE, Soft-iWARP
    /// and Omni-Path the kernel copies the bytes, and verbs has no flag that tells them apart.
    pub(super) fn is_adapter(&self) -> bool {
        ADAPTER_VENDORS.contains(&self.device.attributes.vendor_id)
    }

    /// InfiniBand comes first, as an Ethernet port beside it is most often for management.
    fn reach(&self) -> impl Ord + use<> {
        let reach = is_roce(&self.attributes).then(|| self.gid.reach());
        (reach.is_none(), reach)
    }

    /// In units of 0.1 Gbit/s. The codes are those that `ibv_devinfo` prints.
    fn rate(&self) -> u32 {
        let lanes = match self.attributes.active_width {
            2 => 4,
            4 => 8,
            8 => 12,
            16 => 2,
            _ => 1,
        };
        let lane = match self.attributes.active_speed {
            2 => 50,
            4 | 8 => 100,
            16 => 140,
            32 => 250,
            64 => 500,
            128 => 1000,
            _ => 25,
        };
        lanes * lane
    }

    /// Equal in the ranks of a node that use this port.
    pub(super) fn id(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self.to_string())
    }
}

/// The index of the partition `key` in a port's `table`, as a full member if the port is one.
fn find_partition(table: &[Option<u16>], key: u16) -> io::Result<u16> {
    let position = |key| table.iter().position(|&entry| entry == Some(key));
    let index = position(key | FULL_MEMBER).or_else(|| position(key & !FULL_MEMBER));
    index.map(|index| index as u16).ok_or_else(|| {
        let used = table
            .iter()
            .flatten()
            .filter(|&key| key & !FULL_MEMBER != 0);
        let used: Vec<String> = used.map(|key| format!("{key:#x}")).collect();
        io::Error::other(format!(
            "it is not in the partition {key:#x} (FARSPAN_RDMA_PKEY), only in {}",
            used.join(", ")
        ))
    })
}

fn is_roce(port: &sys::ibv_port_attr) -> bool {
    port.link_layer == sys::IBV_LINK_LAYER_ETHERNET
}

impl std::fmt::Display for Port {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}:{}", self.device_name, self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_membership_comes_first() {
        let table = [Some(0xffff), Some(5), None, Some(0x8005), Some(6), Some(0)];
        let found = [0x7fff, 5, 0x8005, 0x8006].map(|key| find_partition(&table, key).unwrap());
        assert_eq!(found, [0, 3, 3, 4]);
        let error = find_partition(&table, 7).unwrap_err().to_string();
        assert!(
            error.ends_with("only in 0xffff, 0x5, 0x8005, 0x6"),
            "{error}"
        );
    }

    #[test]
    fn routable_version_2_addresses_come_first() {
        let ascending = [
            ("fe80::1", false),
            ("fe80::1", true),
            ("::ffff:169.254.0.1", true),
            ("::ffff:192.0.2.1", false),
            ("2001:db8::1", true),
            ("::ffff:192.0.2.1", true),
        ];
        let reaches = ascending.map(|(address, is_roce_v2)| {
            let bytes = address.parse::<Ipv6Addr>().unwrap().octets();
            Gid {
                index: 0,
                bytes,
                is_roce_v2,
            }
            .reach()
        });
        assert!(reaches.is_sorted_by(|one, next| one < next));
    }
}
