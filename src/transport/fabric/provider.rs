//! Choosing a provider and one of its domains, and reading what it declares.

use std::io;
use std::net::IpAddr;
use std::ptr::{NonNull, null, null_mut};

use super::sys::{self, *};
use crate::Options;
use crate::boot::{offered_addresses, prepare_descriptors};
use crate::transport::{DirectCapabilities, Limits};

/// The providers of networks on which libfabric is the native interface.
const NATIVE: [&str; 3] = ["cxi", "efa", "opx"];
/// The most scatter entries that an operation holds.
pub(super) const MAX_PIECES: usize = 4;
/// All lanes share one endpoint, so a small operation may have to wait for a few of these.
const WORK_BYTES: usize = 1 << 20;

/// Whether `FI_PROVIDER` or the kernel's devices suggest a native provider. Loading libfabric takes
/// up to a third of a second, which other jobs should not spend.
pub(super) fn may_have_native() -> bool {
    let wanted = std::env::var("FI_PROVIDER").unwrap_or_default();
    let devices = |class| std::fs::read_dir(class).into_iter().flatten().flatten();
    let driver = |device: std::fs::DirEntry| device.path().join("device/driver").read_link().ok();
    wanted.split(',').any(|name| NATIVE.contains(&name))
        || devices("/sys/class/cxi").next().is_some()
        || (devices("/sys/class/infiniband").filter_map(driver))
            .any(|driver| driver.ends_with("efa") || driver.ends_with("hfi1"))
}

/// One `fi_info`, or a list of them, that this value owns.
struct Info(NonNull<fi_info>, &'static Library);

impl Info {
    /// A copy of one entry, or an empty one for null.
    fn copy(library: &'static Library, entry: *const fi_info) -> Self {
        // SAFETY: the callers pass null or an entry of a live list.
        let copy = unsafe { (library.fi_dupinfo)(entry) };
        Self(NonNull::new(copy).expect("memory for an fi_info"), library)
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the library made the list, and only this value points to it.
        unsafe { (self.1.fi_freeinfo)(self.0.as_ptr()) }
    }
}

/// What a provider declares for one of its domains.
pub(super) struct Provider {
    info: Info,
    pub(super) name: String,
    pub(super) domain: String,
    fabric: String,
    /// Where it would listen, if it uses IP addresses.
    address: Option<IpAddr>,
    pub(super) capabilities: DirectCapabilities,
    pub(super) limits: Limits,
    pub(super) message_bytes: usize,
    pub(super) transmit_depth: usize,
    pub(super) receive_depth: usize,
    pub(super) needs_polling: bool,
    pub(super) mr_mode: i32,
    pub(super) key_bytes: usize,
    pub(super) av_type: u32,
}

// SAFETY: nothing else points to the `fi_info`, and any thread may free it.
unsafe impl Send for Provider {}

impl Provider {
    /// Every domain that has what farspan needs, and keeps `order`, in libfabric's order.
    fn list(spans_hosts: bool, order: u64) -> io::Result<Vec<Self>> {
        let library = sys::load()?;
        let (hints, mut first) = (Info::copy(library, null()), null_mut());
        prepare_descriptors();
        // SAFETY: `fi_dupinfo` has made the hints and all their attributes.
        let status = unsafe {
            let hints = &mut *hints.0.as_ptr();
            hints.caps = FI_MSG | FI_RMA | if spans_hosts { FI_REMOTE_COMM } else { 0 };
            hints.mode = FI_CONTEXT | FI_CONTEXT2 | FI_ASYNC_IOV;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            (*hints.tx_attr).op_flags = FI_DELIVERY_COMPLETE;
            ((*hints.tx_attr).msg_order, (*hints.rx_attr).msg_order) = (order, order);
            let domain = &mut *hints.domain_attr;
            (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            (library.fi_getinfo)(library.interface(), 0, 0, 0, hints, &mut first)
        };
        if status != -libc::ENODATA {
            check("fi_getinfo", status)?;
        }
        let list = NonNull::new(first).map(|first| Info(first, library));
        // SAFETY: `list` keeps every entry alive.
        let next = |entry: &NonNull<fi_info>| NonNull::new(unsafe { entry.as_ref().next });
        let entries = std::iter::successors(list.as_ref().map(|list| list.0), next);
        let all = entries.map(|entry| Self::read(Info::copy(library, entry.as_ptr())));
        // That fabric of `efa` declares the size of its RMA, but sends only one packet at a time.
        Ok(all.filter(|it| it.fabric != "efa-direct").collect())
    }

    fn read(info: Info) -> Self {
        // SAFETY: an entry from `fi_getinfo` has all attributes, names that are null or C strings,
        // and an address of the length that it states.
        unsafe {
            let entry = info.0.as_ref();
            let (tx, ep, domain) = (&*entry.tx_attr, &*entry.ep_attr, &*entry.domain_attr);
            let is_ip = (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&entry.addr_format);
            let address = (is_ip && !entry.src_addr.is_null())
                .then(|| std::slice::from_raw_parts(entry.src_addr, entry.src_addrlen));
            let (work_bytes, pieces) = (
                WORK_BYTES.min(ep.max_msg_size),
                tx.iov_limit.clamp(1, MAX_PIECES),
            );
            let keeps = |order, bytes| tx.msg_order & order != 0 && bytes >= work_bytes;
            Self {
                name: string((*entry.fabric_attr).prov_name),
                fabric: string((*entry.fabric_attr).name),
                domain: string(domain.name),
                address: address.and_then(ip_address),
                capabilities: DirectCapabilities {
                    // The direct endpoint itself keeps apart reads into the same memory.
                    places_in_order: keeps(FI_ORDER_WAW | FI_ORDER_RMA_WAW, ep.max_order_waw_size)
                        && keeps(FI_ORDER_RAR | FI_ORDER_RMA_RAR, usize::MAX),
                    orders_read_after_write: keeps(
                        FI_ORDER_RAW | FI_ORDER_RMA_RAW,
                        ep.max_order_raw_size,
                    ),
                    completion_is_visible: true,
                    // libfabric promises it for no read or write, and `tcp` does tear them.
                    keeps_words_whole: false,
                    registers_local: domain.mr_mode & FI_MR_LOCAL != 0,
                    completes_on_shared_endpoint: true,
                },
                limits: Limits {
                    // A write that the provider refuses is kept for later, with its memory.
                    inline_bytes: 0,
                    write_pieces: pieces,
                    read_pieces: pieces,
                    work_bytes,
                },
                message_bytes: ep.max_msg_size,
                // `opx` declares no limit.
                transmit_depth: tx.size.min(1 << 16),
                receive_depth: (*entry.rx_attr).size,
                needs_polling: domain.data_progress != FI_PROGRESS_AUTO,
                mr_mode: domain.mr_mode,
                key_bytes: domain.mr_key_size,
                av_type: domain.av_type,
                info,
            }
        }
    }

    pub(super) fn info(&self) -> *mut fi_info {
        self.info.0.as_ptr()
    }

    pub(super) fn library(&self) -> &'static Library {
        self.info.1
    }

    fn is_native(&self) -> bool {
        NATIVE.contains(&&*self.name)
    }

    /// `efa` adds a suffix to its devices' names.
    fn is_on(&self, device: &str) -> bool {
        self.domain == device || self.domain.strip_suffix("-rdm") == Some(device)
    }

    /// The domains of the best provider that the settings allow.
    fn candidates(wish: &Wish) -> io::Result<Vec<Self>> {
        let mut all = Self::list(wish.spans_hosts, 0)?;
        let library = sys::load()?.name();
        let filter = std::env::var("FI_PROVIDER");
        let filter = filter.map_or(String::new(), |it| format!(" under FI_PROVIDER={it}"));
        if all.is_empty() {
            return Err(io::Error::other(format!(
                "{library} has no provider{filter} with reliable messages, reads and writes{}; \
                 `fi_info -l` lists its providers, and FI_LOG_LEVEL=info says why each declines",
                if wish.spans_hosts {
                    " between hosts"
                } else {
                    ""
                },
            )));
        }
        if let Some(device) = &wish.options.rdma_device {
            let mut domains: Vec<_> = all.iter().map(|it| it.domain.clone()).collect();
            all.retain(|it| it.is_on(device));
            if all.is_empty() {
                domains.sort();
                domains.dedup();
                return Err(io::Error::other(format!(
                    "FARSPAN_RDMA_DEVICE is {device}, and the domains of {library}{filter} are {}",
                    domains.join(", ")
                )));
            }
        }
        let best = all.iter().find(|it| it.is_native()).unwrap_or(&all[0]);
        let name = best.name.clone();
        all.retain(|it| it.name == name);
        Ok(all)
    }

    /// `None` if `wish.only_native` and there is no such provider.
    pub(super) fn choose(wish: &Wish) -> io::Result<Option<Self>> {
        let mut domains = Self::candidates(wish)?;
        if wish.only_native && !domains[0].is_native() {
            return Ok(None);
        }
        let chosen = if domains[0].address.is_some() {
            domains.swap_remove(by_address(&domains, wish)?)
        } else {
            // A domain is listed once for each set of modes that it can work in.
            let mut seen = std::collections::HashSet::new();
            domains.retain(|it| seen.insert(it.domain.clone()));
            // Neighbours in rank are likely to be near the same adapter.
            let (index, ranks) = wish.place;
            domains.swap_remove(index * domains.len() / ranks)
        };
        // A provider may promise an order only if it is asked for it.
        let writes = FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR;
        for order in [writes | FI_ORDER_RMA_RAW, writes] {
            let same = |it: &Self| {
                (&it.name, &it.fabric, &it.domain, it.address)
                    == (&chosen.name, &chosen.fabric, &chosen.domain, chosen.address)
            };
            if let Some(ordered) = Self::list(wish.spans_hosts, order)?.into_iter().find(same) {
                return Ok(Some(ordered));
            }
        }
        Ok(Some(chosen))
    }
}

impl std::fmt::Display for Provider {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let library = self.library().name();
        write!(formatter, "{} on {}, {library}", self.name, self.domain)
    }
}

/// What a rank asks of a provider.
pub(super) struct Wish<'a> {
    pub(super) options: &'a Options,
    pub(super) spans_hosts: bool,
    pub(super) only_native: bool,
    /// This rank's index on its node, and the node's number of ranks.
    pub(super) place: (usize, usize),
}

/// The index of the domain on the interface that the control service would take.
fn by_address(domains: &[Provider], wish: &Wish) -> io::Result<usize> {
    let wanted = match wish.spans_hosts {
        true => offered_addresses(wish.options).map_err(io::Error::other)?,
        false => vec![std::net::Ipv4Addr::LOCALHOST.into()],
    };
    let find = |&address| domains.iter().position(|it| it.address == Some(address));
    match (wanted.iter().find_map(find), &wish.options.interface) {
        (None, Some(name)) if wish.spans_hosts && wish.options.rdma_device.is_none() => {
            Err(io::Error::other(format!(
                "the provider {} has no domain on FARSPAN_INTERFACE={name}",
                domains[0].name
            )))
        }
        (found, _) => Ok(found.unwrap_or(0)),
    }
}

/// The address in a `sockaddr_in` or a `sockaddr_in6`.
fn ip_address(socket: &[u8]) -> Option<IpAddr> {
    match i32::from(u16::from_ne_bytes(*socket.first_chunk()?)) {
        libc::AF_INET => Some((*socket.get(4..)?.first_chunk::<4>()?).into()),
        libc::AF_INET6 => Some((*socket.get(8..)?.first_chunk::<16>()?).into()),
        _ => None,
    }
}
