//! The server route: requests that a process on the target's node carries out.
//!
//! A [`Connection`] has a [`requester`] half and a [`responder`] half, which speak [`protocol`]
//! through the buffers of [`framing`]. The data server is the handlers below, on the engine.

mod buffers;
mod connection;
mod framing;
#[cfg(test)]
mod fuzz;
#[cfg(any(test, fuzzing))]
pub(super) mod harness;
pub(super) mod protocol;
mod requester;
mod responder;
#[cfg(feature = "cuda")]
mod staging;

use std::io;
use std::sync::{Arc, Mutex};

pub(super) use buffers::BufferPool;
pub(super) use connection::Connection;
pub(super) use framing::UNBUFFERED_BYTES;
use protocol::Purpose;

use super::network::Network;
use super::request::Channel;
use crate::memory::lock;
use crate::progress::{Handler, Source, Watched};

/// Makes this process a data server until its engine stops.
pub(super) fn listen(network: &Arc<Network>) {
    let (network, source) = (network.clone(), Source::new(&network.engine));
    let listener = Arc::new(Listener { network, source });
    listener.source.set_handler(listener.clone());
    listener.source.waker().wake();
}

struct Listener {
    network: Arc<Network>,
    source: Source,
}

impl Listener {
    fn accept(&self) -> io::Result<bool> {
        let Self { network, source } = self;
        let Some((origin, endpoint)) = network.messages.accept(&source.waker())? else {
            if !network.messages.capabilities().can_sleep {
                source.keep_polling();
            }
            return Ok(false);
        };
        let mut link = Watched::new(endpoint, Source::new(&network.engine));
        link.endpoint.set_waker(link.source.waker());
        let connection = Connection::new(network, link);
        let client = Arc::new(Client {
            network: network.clone(),
            origin,
            connection: Mutex::default(),
        });
        connection.source().set_handler(client.clone());
        *lock(&client.connection) = Some(connection);
        client.poll();
        // There may be more.
        source.waker().wake();
        Ok(true)
    }
}

impl Handler for Listener {
    fn poll(&self) -> bool {
        self.accept().unwrap_or_else(|cause| {
            let message = format!("the data server cannot accept a connection: {cause}");
            self.network.fail_soon(message);
            false
        })
    }
}

/// A connection that another node's rank has opened.
struct Client {
    network: Arc<Network>,
    origin: usize,
    /// `None` once it has closed, or has become the channel of a lane.
    connection: Mutex<Option<Connection>>,
}

impl Handler for Client {
    fn poll(&self) -> bool {
        let mut slot = lock(&self.connection);
        let Some(connection) = &mut *slot else {
            return false;
        };
        let served = connection.poll().and_then(|()| connection.flush(false));
        let node = self.network.topology.node_of[self.origin] as usize;
        match served.and_then(|moved| connection.arm(true).map(|()| moved)) {
            Ok(moved) => {
                match connection.take_greeting() {
                    Some(Purpose::Shared) => self.network.share_connection(node, slot.take()),
                    Some(Purpose::CallBack) => self.network.share_connection(node, None),
                    _ => {}
                }
                moved
            }
            Err(cause) => {
                if !connection.may_end_with(&cause) {
                    let message =
                        format!("the connection from rank {} failed: {cause}", self.origin);
                    self.network.fail_soon(message);
                }
                *slot = None;
                true
            }
        }
    }
}
