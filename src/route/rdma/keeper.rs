//! The keeper: a thread in each node's first rank that owns the node's target-side queue pairs and
//! registrations. It sleeps except while one of those is made or dropped; no data passes through it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use bytemuck::Zeroable;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use socket2::Socket;

use super::device::{Access, Device, Need, Pinned, Region};
use super::line::{Answer, CONNECT, Doorway, Question, REGISTER, REVOKE, Records};
use super::queue::{Capacity, Completions, Far, Queue};
use super::{error_code, is_same_secret};
use crate::boot::{Boot, Secret, Topology, keep_descriptors_spare, network};
use crate::memory::{Arena, Key};
use crate::{Error, Options, Result};

/// The most lines that have not shown the secret yet. The oldest makes way; a rank tries again.
const MAX_STRANGERS: usize = 128;
const STOP: u64 = 0;
const LISTENER: u64 = 1;

/// Dropping it stops the thread, and revokes everything.
pub(super) struct Keeper {
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

struct Client {
    queue: Option<Queue>,
    records: Records<Question>,
}

struct Desk {
    events: OwnedFd,
    listener: Socket,
    clients: HashMap<u64, Client>,
    last_id: u64,
    /// Oldest first.
    strangers: VecDeque<u64>,
    regions: HashMap<Key, Region>,
    /// Targets complete nothing, so they all share this.
    completions: Arc<Completions>,
    marker: Pinned,
    secret: Secret,
    device: Arc<Device>,
    arena: Arc<Arena>,
}

impl Keeper {
    pub(super) fn start(
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        arena: &Arc<Arena>,
        device: &Arc<Device>,
        options: &Options,
    ) -> Result<(Self, Doorway)> {
        let (listener, address, port) = network::listen(topology, options, i32::MAX)?;
        let start = || -> io::Result<_> {
            let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
            let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(&events, &stop, EventData::new_u64(STOP), EventFlags::IN)?;
            epoll::add(
                &events,
                &listener,
                EventData::new_u64(LISTENER),
                EventFlags::IN,
            )?;
            let mut desk = Desk {
                events,
                listener,
                clients: HashMap::new(),
                last_id: LISTENER,
                strangers: VecDeque::new(),
                regions: HashMap::new(),
                completions: Completions::new(device, 1)?,
                marker: device.pin(1, Access::Remote, Need::Essential)?,
                secret: topology.secret,
                device: device.clone(),
                arena: arena.clone(),
            };
            let doorway = Doorway {
                address,
                port: port.into(),
                arena: arena.base().addr() as u64,
                marker: Far {
                    address: desk.marker.piece(0, 1).start.addr() as u64,
                    key: desk.marker.region.remote_key().into(),
                },
            };
            let boot = boot.clone();
            // Without its keeper the job could only hang.
            let serve = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                desk.serve()
            })) {
                Ok(Ok(())) => {}
                Ok(Err(cause)) => boot.abort(&format!(
                    "cannot accept an RDMA connection: {cause} (see `ulimit -n`)"
                )),
                Err(_) => boot.abort("the RDMA keeper panicked"),
            };
            let thread = std::thread::Builder::new().name("farspan-keeper".to_owned());
            let thread = Some(thread.spawn(serve)?);
            Ok((Self { stop, thread }, doorway))
        };
        start().map_err(Error::starting("starting the RDMA keeper"))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
        self.thread.take().map(JoinHandle::join);
    }
}

impl Desk {
    fn serve(&mut self) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 32];
        loop {
            let events = match epoll::wait(&self.events, &mut events, None) {
                Err(Errno::INTR) => continue,
                waited => waited?.0,
            };
            for event in events {
                match event.data.u64() {
                    STOP => return Ok(()),
                    LISTENER => self.accept()?,
                    id => self.attend(id).unwrap_or_else(|_| self.dismiss(id)),
                }
            }
        }
    }

    fn accept(&mut self) -> io::Result<()> {
        crate::boot::prepare_descriptors();
        let socket = match self.listener.accept() {
            Ok((socket, _)) => socket,
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                let stranger = self.strangers.pop_front().ok_or(cause)?;
                self.dismiss(stranger);
                return Ok(());
            }
            // The connection has failed already.
            Err(_) => return Ok(()),
        };
        keep_descriptors_spare(&socket);
        self.last_id += 1;
        epoll::add(
            &self.events,
            &socket,
            EventData::new_u64(self.last_id),
            EventFlags::IN,
        )?;
        let (queue, records) = (None, Records::new(socket));
        self.clients.insert(self.last_id, Client { queue, records });
        self.strangers.push_back(self.last_id);
        if self.strangers.len() > MAX_STRANGERS {
            self.dismiss(self.strangers[0]);
        }
        Ok(())
    }

    fn dismiss(&mut self, id: u64) {
        self.strangers.retain(|&stranger| stranger != id);
        if let Some(client) = self.clients.remove(&id) {
            // Closing would leave it in the event set if a forked child held a copy.
            let _ = epoll::delete(&self.events, &client.records.socket);
        }
    }

    fn attend(&mut self, id: u64) -> io::Result<()> {
        let Some(client) = self.clients.get_mut(&id) else {
            return Ok(());
        };
        let Some(question) = client.records.receive()? else {
            return Ok(());
        };
        if !is_same_secret(&question.secret, &self.secret) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.strangers.retain(|&stranger| stranger != id);
        let mut answer = Answer::zeroed();
        let mut carry_out = || -> io::Result<()> {
            match question.task {
                CONNECT => {
                    let queue = Queue::new(&self.completions, Capacity::TARGET)?;
                    let queue = client.queue.insert(queue);
                    answer.address = queue.address;
                    queue.connect(&question.address)?;
                }
                REGISTER => {
                    let found = self.arena.table().find(question.key);
                    let segment = found.ok_or(Errno::INVAL)?.0;
                    let start = self.arena.base().wrapping_add(segment.offset);
                    // SAFETY: an owner revokes its allocation before it frees it.
                    let region = unsafe {
                        self.device.register(
                            start,
                            segment.bytes,
                            Access::Remote,
                            Need::Optional,
                        )?
                    };
                    answer.remote_key = region.remote_key();
                    self.regions.insert(question.key, region);
                }
                REVOKE => drop(self.regions.remove(&question.key)),
                _ => {}
            }
            Ok(())
        };
        answer.error = carry_out().err().map_or(0, |error| error_code(&error));
        client.records.send(&answer)
    }
}
