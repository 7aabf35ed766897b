//! Choosing the device, port and GID to use.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::ptr::NonNull;

use super::sys as ffi;

use super::{check, made};
use crate::{Error, Options, Result};

/// An active port of an open device.
pub(super) struct Port {
    pub(super) context: NonNull<ffi::ibv_context>,
    /// As in "mlx5_0:1".
    pub(super) name: String,
    pub(super) number: u8,
    pub(super) device: ffi::ibv_device_attr,
    pub(super) attributes: ffi::ibv_port_attr,
    pub(super) gid: Gid,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for Port {}
// SAFETY: as above.
unsafe impl Sync for Port {}

#[derive(Clone, Copy, Default)]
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

struct DeviceList(*mut *mut ffi::ibv_device, usize);

impl DeviceList {
    fn new() -> Self {
        let mut count = 0;
        // SAFETY: it only writes the count. A kernel without RDMA gives null and leaves it 0.
        let list = unsafe { ffi::ibv_get_device_list(&mut count) };
        Self(list, count.max(0) as usize)
    }

    /// Sorted by name, so that equal nodes choose alike.
    fn devices(&self) -> Vec<(String, *mut ffi::ibv_device)> {
        // SAFETY: the list holds this many devices, whose names are C strings.
        let entry = |at| unsafe {
            let device = *self.0.add(at);
            let name = CStr::from_ptr(ffi::ibv_get_device_name(device));
            (name.to_string_lossy().into_owned(), device)
        };
        let mut devices: Vec<_> = (0..self.1).map(entry).collect();
        devices.sort();
        devices
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: open devices do not need the list.
            unsafe { ffi::ibv_free_device_list(self.0) };
        }
    }
}

/// Why a rank has no port.
pub(super) enum Lack {
    Device,
    /// There are devices. This is what is wrong with them.
    UsablePort(String),
}

impl Port {
    /// The best port that the settings allow. Only a setting that names nothing is an error.
    pub(super) fn choose(options: &Options) -> Result<Result<Self, Lack>> {
        if ffi::load().is_err() {
            return Ok(Err(Lack::Device));
        }
        let list = DeviceList::new();
        let wanted = options.rdma_device.as_deref();
        let (mut usable, mut faults, mut names) = (Vec::new(), Vec::new(), Vec::new());
        for (name, device) in list.devices() {
            let device_wanted = wanted.is_none_or(|wanted| wanted == name);
            for number in 1..=u8::MAX {
                let label = format!("{name}:{number}");
                let is_wanted = device_wanted || wanted == Some(&label);
                // SAFETY: the list is alive.
                let opened = unsafe { Self::open(device, label.clone(), number) };
                let ports = opened.as_ref().map_or(0, |port| port.device.phys_port_cnt);
                match opened.and_then(|port| port.with_gid(options.rdma_gid_index)) {
                    _ if !is_wanted => {}
                    Ok(port) => usable.push(port),
                    Err(fault) => faults.push(format!("{label}: {fault}")),
                }
                names.push(label);
                if number >= ports {
                    break;
                }
            }
        }
        // Of equals `max_by_key` takes the last.
        match usable.into_iter().rev().max_by_key(Self::merit) {
            Some(port) => Ok(Ok(port)),
            None if names.is_empty() => Ok(Err(Lack::Device)),
            None if faults.is_empty() => Err(Error::Setting {
                name: "FARSPAN_RDMA_DEVICE",
                value: wanted.unwrap_or_default().to_owned(),
                expected: format!("one of {}", names.join(", ")),
            }),
            None => Ok(Err(Lack::UsablePort(faults.join("; ")))),
        }
    }

    /// # Safety
    /// `device` is from a live list.
    unsafe fn open(device: *mut ffi::ibv_device, name: String, number: u8) -> io::Result<Self> {
        // SAFETY: the caller's promise; the attributes are plain numbers, which the queries fill.
        unsafe {
            if (*device).transport_type != ffi::IBV_TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let mut port = Self {
                context: made("opening the device", ffi::ibv_open_device(device))?,
                name,
                number,
                device: std::mem::zeroed(),
                attributes: std::mem::zeroed(),
                gid: Gid::default(),
            };
            let context = port.context.as_ptr();
            let status = ffi::ibv_query_device(context, &mut port.device);
            check("querying the device", status)?;
            let status = ffi::ibv_query_port(context, number, &mut port.attributes);
            check("querying the port", status).map(|()| port)
        }
    }

    fn with_gid(mut self, wanted: Option<u8>) -> io::Result<Self> {
        if self.attributes.state != ffi::IBV_PORT_ACTIVE {
            let fault = "the port is not active (see `ibv_devinfo`)";
            return Err(io::Error::other(fault));
        }
        let indices = (0..self.attributes.gid_tbl_len).map_while(|index| index.try_into().ok());
        let mut gids = indices.filter_map(|index| self.gid_at(index));
        let chosen = match wanted {
            Some(index) => self.gid_at(index),
            None if self.is_roce() => gids.min_by_key(|gid| std::cmp::Reverse(gid.reach())),
            None => gids.next(),
        };
        self.gid = chosen.ok_or_else(|| {
            io::Error::other(match wanted {
                Some(index) => format!(
                    "it has no GID {index} (FARSPAN_RDMA_GID_INDEX; `ibv_devinfo -v` lists them)"
                ),
                None => "it has no GID; give its network interface an address".to_owned(),
            })
        })?;
        Ok(self)
    }

    fn gid_at(&self, index: u8) -> Option<Gid> {
        let (context, port) = (self.context.as_ptr(), self.number);
        let mut entry: ffi::ibv_gid_entry = bytemuck::Zeroable::zeroed();
        let bytes = size_of_val(&entry);
        // SAFETY: the context is open, and the calls fill no more than the entry.
        let status = unsafe {
            match ffi::load().ok()?._ibv_query_gid_ex {
                Some(query) => query(context, port.into(), index.into(), &mut entry, 0, bytes),
                None => ffi::ibv_query_gid(context, port, index.into(), &mut entry.gid),
            }
        };
        // Older libraries leave the type to sysfs, and give zeros for an unused index.
        let device = self.name.rsplit_once(':')?.0;
        let path = format!("/sys/class/infiniband/{device}/ports/{port}/gid_attrs/types/{index}");
        let listed_as_v2 = || std::fs::read(path).is_ok_and(|kind| kind.starts_with(b"RoCE v2"));
        (status == 0 && entry.gid.raw[8..] != [0; 8]).then(|| Gid {
            index,
            bytes: entry.gid.raw,
            is_roce_v2: entry.gid_type == ffi::IBV_GID_TYPE_ROCE_V2 || listed_as_v2(),
        })
    }

    fn is_roce(&self) -> bool {
        self.attributes.link_layer == ffi::IBV_LINK_LAYER_ETHERNET
    }

    /// Whether packets to the port with `gid` must be addressed by GID, and not just by LID.
    pub(super) fn needs_global_header(&self, gid: &[u8; 16]) -> bool {
        let other_subnet = gid[..8] != self.gid.bytes[..8];
        self.is_roce() || other_subnet || self.attributes.flags & ffi::IBV_QPF_GRH_REQUIRED != 0
    }

    /// InfiniBand comes first, as an Ethernet port beside it is most often for management.
    fn merit(&self) -> impl Ord + use<> {
        let reach = self.is_roce().then(|| self.gid.reach());
        (!self.is_roce(), reach, self.attributes.active_speed)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: whatever was made on the context keeps the port alive.
        unsafe { ffi::ibv_close_device(self.context.as_ptr()) };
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
