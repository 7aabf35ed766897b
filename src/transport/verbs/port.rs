//! Choosing the device, port and GID to use.

use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use super::device::Device;
use super::sys;
use crate::{Error, Options, Result};

/// An active port of an open device.
pub(super) struct Port {
    pub(super) device: Arc<Device>,
    pub(super) device_name: String,
    pub(super) number: u8,
    pub(super) attributes: sys::ibv_port_attr,
    pub(super) gid: Gid,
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

impl Port {
    /// The best port that the settings allow. Only a setting that names nothing is an error.
    pub(super) fn choose(options: &Options) -> Result<Result<Self, NoPort>> {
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
        let (mut usable, mut faults, mut labels) = (Vec::new(), Vec::new(), Vec::new());
        for (name, device) in devices {
            let ports = device.as_ref().map_or(1, |it| it.attributes.phys_port_cnt);
            let device = device.map(Arc::new);
            for number in 1..=ports {
                let label = format!("{name}:{number}");
                if wanted.is_none_or(|wanted| wanted == name || wanted == label) {
                    let open = |device| Self::new(device, &name, number, options.rdma_gid_index);
                    match device.as_ref().map(open) {
                        Ok(Ok(port)) => usable.push(port),
                        Ok(Err(fault)) => faults.push(format!("{label}: {fault}")),
                        Err(fault) => faults.push(format!("{name}: {fault}")),
                    }
                }
                labels.push(label);
            }
        }
        // Of equals `max_by_key` takes the last.
        match usable.into_iter().rev().max_by_key(Self::merit) {
            Some(port) => Ok(Ok(port)),
            None if faults.is_empty() => Err(Error::Setting {
                name: "FARSPAN_RDMA_DEVICE",
                value: wanted.unwrap_or_default().to_owned(),
                expected: format!("one of {}", labels.join(", ")),
            }),
            None => none(true, faults.join("; ")),
        }
    }

    fn new(device: &Arc<Device>, name: &str, number: u8, wanted: Option<u8>) -> io::Result<Self> {
        let attributes = device.query_port(number)?;
        if attributes.state != sys::IBV_PORT_ACTIVE {
            return Err(io::Error::other(
                "the port is not active (see `ibv_devinfo`)",
            ));
        }
        let gid_at = |index| {
            let (bytes, kind) = device.query_gid(number, index)?;
            let path =
                format!("/sys/class/infiniband/{name}/ports/{number}/gid_attrs/types/{index}");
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
        let gid = match wanted {
            Some(index) => gid_at(index),
            None if is_roce(&attributes) => gids.min_by_key(|gid| std::cmp::Reverse(gid.reach())),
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
        Ok(Self {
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

    /// InfiniBand comes first, as an Ethernet port beside it is most often for management.
    fn merit(&self) -> impl Ord + use<> {
        let reach = is_roce(&self.attributes).then(|| self.gid.reach());
        (reach.is_none(), reach, self.attributes.active_speed)
    }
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
