//! libfabric's objects: a domain with one endpoint, one completion queue, an address vector and
//! memory regions. Every call into a provider is here, and `&mut self` keeps them apart, as
//! `FI_THREAD_DOMAIN` asks.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use bytemuck::{Pod, Zeroable};

use super::provider::{MAX_PIECES, Provider};
use super::sys::*;
use crate::boot::{prepare_descriptors, random};
use crate::memory::Span;
use crate::transport::Piece;

/// An open object of libfabric's. Each starts with a `fid`.
struct Object<T>(*mut T);

// SAFETY: libfabric's objects belong to no thread, and only their `Domain` uses them.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    fn open(
        call: &'static str,
        open: impl FnOnce(&mut *mut T) -> c_int,
    ) -> Result<Self, CallError> {
        let mut object = null_mut();
        check(call, open(&mut object)).map(|()| Self(object))
    }

    fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    fn bind<U>(&self, call: &'static str, to: &Object<U>, flags: u64) -> Result<(), CallError> {
        // SAFETY: both objects are open.
        check(call, unsafe {
            ((*(*self.fid()).ops).bind)(self.fid(), to.fid(), flags)
        })
    }

    /// Runs `FI_ENABLE` or `FI_GETWAIT`, and returns the descriptor that the latter gives.
    fn control(&self, call: &'static str, command: c_int) -> Result<RawFd, CallError> {
        let mut descriptor: RawFd = -1;
        let argument = match command {
            FI_GETWAIT => (&raw mut descriptor).cast(),
            _ => null_mut(),
        };
        // SAFETY: the object is open, and the wait object of `FI_WAIT_FD` is an `int`.
        let status = unsafe {
            let control = (*(*self.fid()).ops).control;
            control.map_or(-libc::ENOSYS, |it| it(self.fid(), command, argument))
        };
        check(call, status).map(|()| descriptor)
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open, and nothing uses it afterwards.
        unsafe { ((*(*self.fid()).ops).close)(self.fid()) };
    }
}

/// How other ranks name the first byte of a region.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) key: u64,
}

/// A registration, which lasts until it is given to `deregister`.
#[derive(Clone, Copy)]
pub(super) struct Region {
    number: u64,
    pub(super) descriptor: u64,
    pub(super) remote: Remote,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Receive,
    Send,
    Read,
    Write,
}

impl Call {
    pub(super) fn name(self) -> &'static str {
        ["fi_recvmsg", "fi_sendmsg", "fi_readmsg", "fi_writemsg"][self as usize]
    }
}

/// What a provider may use of an operation until it is complete.
#[repr(C)]
pub(super) struct Arguments {
    /// The `fi_context2`. It comes first, so its address is the operation's.
    context: [usize; 8],
    local: [libc::iovec; MAX_PIECES],
    descriptors: [u64; MAX_PIECES],
    count: usize,
    remote: fi_rma_iov,
    pub(super) call: Call,
}

impl Arguments {
    pub(super) const EMPTY: Self = Self {
        context: [0; 8],
        local: [libc::iovec {
            iov_base: null_mut(),
            iov_len: 0,
        }; MAX_PIECES],
        descriptors: [0; MAX_PIECES],
        count: 0,
        remote: fi_rma_iov {
            addr: 0,
            len: 0,
            key: 0,
        },
        call: Call::Send,
    };

    /// It writes only what the provider reads.
    #[inline(always)]
    pub(super) fn set(&mut self, (call, pieces, remote): (Call, &[Piece], Remote)) {
        for (at, Piece { memory, key }) in pieces.iter().enumerate() {
            self.local[at].iov_base = match call {
                Call::Receive | Call::Read => memory.as_mut_ptr().cast(),
                Call::Send | Call::Write => memory.as_ptr().cast_mut().cast(),
            };
            (self.local[at].iov_len, self.descriptors[at]) = (memory.len(), *key);
        }
        (self.call, self.count) = (call, pieces.len());
        self.remote = fi_rma_iov {
            addr: remote.address,
            len: pieces.iter().map(|piece| piece.memory.len()).sum(),
            key: remote.key,
        };
    }
}

/// What the completion queue has.
pub(super) enum Completions {
    Done(usize),
    /// The context, which is 0 if no operation is to blame, and the cause.
    Failed(usize, String),
}

/// The fields are closed in their order.
pub(super) struct Domain {
    /// `None` once it is closed.
    endpoint: Option<Object<fid_ep>>,
    regions: BTreeMap<u64, Object<fid_mr>>,
    queue: Object<fid_cq>,
    addresses: Object<fid_av>,
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    pub(super) provider: Provider,
    /// The completion queue's, if the provider can wait.
    pub(super) descriptor: Option<RawFd>,
    last_region: u64,
}

impl Domain {
    pub(super) fn open(provider: Provider, ranks: usize, receives: usize) -> io::Result<Self> {
        let info = provider.info();
        prepare_descriptors();
        // SAFETY: `info` is from `fi_getinfo`, and each call is on an object that has just opened.
        let mut opened = unsafe {
            let fabric = Object::open("fi_fabric", |into| {
                (provider.library().fi_fabric)((*info).fabric_attr, into, 0)
            })?;
            let domain = Object::open("fi_domain", |into| {
                ((*(*fabric.0).ops).domain)(fabric.0, info, into, 0)
            })?;
            let calls = &*(*domain.0).ops;
            let mut table = fi_av_attr {
                r#type: provider.av_type,
                count: ranks,
                ..Default::default()
            };
            let addresses = Object::open("fi_av_open", |into| {
                (calls.av_open)(domain.0, &mut table, into, 0)
            })?;
            let open_queue = |wait_obj| {
                let mut attributes = fi_cq_attr {
                    size: provider.transmit_depth + receives,
                    format: FI_CQ_FORMAT_MSG,
                    wait_obj,
                    ..Default::default()
                };
                Object::open("fi_cq_open", |into| {
                    (calls.cq_open)(domain.0, &mut attributes, into, 0)
                })
            };
            let waiting = open_queue(FI_WAIT_FD).ok().and_then(|queue| {
                let descriptor = queue.control("fi_control", FI_GETWAIT).ok()?;
                (descriptor >= 0).then_some((queue, Some(descriptor)))
            });
            let polled = || open_queue(FI_WAIT_NONE).map(|queue| (queue, None));
            let (queue, descriptor) = waiting.map_or_else(polled, Ok)?;
            // `efa` adds these flags to every message's. Writes ask for delivery themselves.
            if provider.name == "efa" {
                (*(*info).tx_attr).op_flags &= !FI_DELIVERY_COMPLETE;
            }
            let endpoint = Object::open("fi_endpoint", |into| {
                (calls.endpoint)(domain.0, info, into, 0)
            })?;
            endpoint.bind("fi_ep_bind", &addresses, 0)?;
            endpoint.bind("fi_ep_bind", &queue, FI_SEND | FI_RECV)?;
            endpoint.control("fi_enable", FI_ENABLE)?;
            Self {
                endpoint: Some(endpoint),
                regions: BTreeMap::new(),
                queue,
                addresses,
                domain,
                fabric,
                provider,
                descriptor,
                // A key is all that guards a region from other jobs, so keys start at random.
                last_region: random::<u64>()? >> 2,
            }
        };
        if opened.descriptor.is_some() && opened.try_wait().is_err() {
            opened.descriptor = None;
        }
        Ok(opened)
    }

    fn endpoint(&self, call: &'static str) -> Result<&Object<fid_ep>, CallError> {
        (self.endpoint.as_ref()).ok_or(CallError(call, libc::ESHUTDOWN))
    }

    /// The endpoint's address.
    pub(super) fn name(&mut self) -> io::Result<Vec<u8>> {
        let (endpoint, mut name, mut len) = (self.endpoint("fi_getname")?, vec![0; 512], 512);
        // SAFETY: the endpoint is open, and `name` holds `len` bytes.
        check("fi_getname", unsafe {
            ((*(*endpoint.0).cm).getname)(endpoint.fid(), name.as_mut_ptr(), &mut len)
        })?;
        name.truncate(len);
        Ok(name)
    }

    /// The `fi_addr_t` for the `name` of another endpoint of the same provider.
    pub(super) fn insert(&mut self, name: &[u8]) -> io::Result<u64> {
        let (table, mut address) = (self.addresses.0, 0);
        // SAFETY: the table is open, and `name` is one whole address in the provider's format.
        let count =
            unsafe { ((*(*table).ops).insert)(table, name.as_ptr(), 1, &mut address, 0, 0) };
        check(
            "fi_av_insert",
            if count == 0 { -libc::EINVAL } else { count },
        )?;
        Ok(address)
    }

    pub(super) fn register(
        &mut self,
        memory: Span<'static>,
        access: u64,
    ) -> Result<Region, CallError> {
        self.endpoint("fi_mr_reg")?;
        let has = |mode| self.provider.mr_mode & mode != 0;
        let key_bits = if has(FI_MR_PROV_KEY) {
            64
        } else {
            8 * self.provider.key_bytes.clamp(1, 8)
        };
        let mask = u64::MAX >> (64 - key_bits);
        // Short keys wrap around, and come back as late as they can.
        let mut numbers = (self.last_region + 1..).take(self.regions.len() + 1);
        self.last_region = numbers
            .find(|number| !self.regions.contains_key(&(number & mask)))
            .ok_or(CallError("fi_mr_reg", libc::ENOSPC))?;
        let (number, domain, start) = (self.last_region & mask, &self.domain, memory.as_ptr());
        // SAFETY: the domain is open, and a span stays valid for as long as its registration.
        let region = Object::open("fi_mr_reg", |into| unsafe {
            let register = (*(*domain.0).mr).reg;
            register(
                domain.fid(),
                start,
                memory.len(),
                access,
                0,
                number,
                0,
                into,
                0,
            )
        })?;
        if has(FI_MR_ENDPOINT) {
            region.bind("fi_mr_bind", self.endpoint("fi_mr_bind")?, 0)?;
            region.control("fi_mr_enable", FI_ENABLE)?;
        }
        // SAFETY: the region is open.
        let (descriptor, key) = unsafe { ((*region.0).mem_desc, (*region.0).key) };
        let address = if has(FI_MR_VIRT_ADDR) {
            start.addr() as u64
        } else {
            0
        };
        self.regions.insert(number, region);
        Ok(Region {
            number,
            descriptor,
            remote: Remote { address, key },
        })
    }

    pub(super) fn deregister(&mut self, region: Region) {
        self.regions.remove(&region.number);
    }

    /// Starts an operation with the rank at `address`, and returns false if the provider has no room.
    ///
    /// # Safety
    /// `arguments` and the memory that they name stay valid and in place until the operation is
    /// complete or the endpoint is closed.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        arguments: *mut Arguments,
        address: u64,
    ) -> Result<bool, CallError> {
        // SAFETY: the endpoint is open, and the arguments outlive the operation.
        unsafe {
            let call = (*arguments).call;
            let endpoint = self.endpoint(call.name())?.0;
            let message = fi_msg {
                msg_iov: (&raw const (*arguments).local).cast(),
                desc: (&raw const (*arguments).descriptors).cast(),
                iov_count: (*arguments).count,
                addr: address,
                context: arguments.expose_provenance(),
                data: 0,
            };
            let access = fi_msg_rma {
                msg_iov: message.msg_iov,
                desc: message.desc,
                iov_count: message.iov_count,
                addr: address,
                rma_iov: &raw const (*arguments).remote,
                rma_iov_count: 1,
                context: message.context,
                data: 0,
            };
            let (messages, rma) = (&*(*endpoint).msg, &*(*endpoint).rma);
            let status = match call {
                Call::Receive => (messages.recvmsg)(endpoint, &message, FI_COMPLETION),
                Call::Send => {
                    (messages.sendmsg)(endpoint, &message, FI_COMPLETION | FI_INJECT_COMPLETE)
                }
                Call::Read => (rma.readmsg)(endpoint, &access, FI_COMPLETION),
                Call::Write => {
                    (rma.writemsg)(endpoint, &access, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                }
            };
            has_room(call.name(), status as c_int)
        }
    }

    /// Lets the provider make progress, and fills the start of `into`.
    #[inline(always)]
    pub(super) fn read(&mut self, into: &mut [fi_cq_msg_entry]) -> Result<Completions, CallError> {
        let queue = self.queue.0;
        // SAFETY: the queue is open and has this format, and `text` is as long as is said.
        unsafe {
            let calls = &*(*queue).ops;
            let count = (calls.read)(queue, into.as_mut_ptr(), into.len()) as c_int;
            if count != -FI_EAVAIL {
                return has_room("fi_cq_read", count).map(|_| Completions::Done(count.max(0) as _));
            }
            let (mut error, mut text) = (fi_cq_err_entry::default(), [0; 256]);
            if !has_room(
                "fi_cq_readerr",
                (calls.readerr)(queue, &mut error, 0) as c_int,
            )? {
                return Ok(Completions::Done(0));
            }
            let mut cause = io::Error::from(CallError("libfabric", error.err.abs())).to_string();
            if error.prov_errno != 0 {
                let (code, data, into) = (error.prov_errno, error.err_data, text.as_mut_ptr());
                let detail = string((calls.strerror)(queue, code, data, into, text.len() - 1));
                cause += &format!(" ({}: {detail})", self.provider.name);
            }
            Ok(Completions::Failed(error.op_context, cause))
        }
    }

    /// Whether a thread may now sleep on the descriptor. If not, it has to `read` again.
    pub(super) fn try_wait(&mut self) -> Result<bool, CallError> {
        // SAFETY: the fabric and its queue are open.
        let status = unsafe {
            let try_wait = (*(*self.fabric.0).ops).trywait;
            try_wait.map_or(-libc::ENOSYS, |it| {
                it(self.fabric.0, &mut self.queue.fid(), 1)
            })
        };
        has_room("fi_trywait", status)
    }

    /// Ends all operations and registrations, after which the provider touches none of their memory.
    pub(super) fn close(&mut self) {
        // `cxi` keeps an endpoint that has regions bound to it, and `efa` a region that has receives.
        if self.provider.mr_mode & FI_MR_ENDPOINT != 0 {
            self.regions.clear();
        }
        self.endpoint = None;
        self.regions.clear();
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.close();
    }
}

/// False for `-FI_EAGAIN`.
fn has_room(call: &'static str, status: c_int) -> Result<bool, CallError> {
    if status == -FI_EAGAIN {
        return Ok(false);
    }
    check(call, status).map(|()| true)
}
