//! Agreeing at start-up whether the job uses libfabric.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of};
use rustix::process::{Resource, getrlimit, setrlimit};

use super::Fabric;
use super::domain::Domain;
use super::provider::{Provider, Wish, may_have_native};
use super::queue::Queue;
use super::sys::{FI_READ, FI_REMOTE_READ};
use super::worker::{Caller, RECEIVES, Worker};
use crate::boot::{random, say};
use crate::memory::{Key, Span, lock};
use crate::transport::{Environment, Piece, Transport, Verb, Work};
use crate::{Error, Link, Options, Rdma, Result};

const TRIAL_TIME: Duration = Duration::from_secs(20);
const TRIAL_POLL_GAP: Duration = Duration::from_micros(200);

/// For diagnosis: the provider that a job would take on this host, if it would look for one.
pub(crate) fn survey(options: &Options) -> Result<Option<String>> {
    let wish = Wish {
        options,
        spans_hosts: false,
        only_native: options.link != Link::Fabric,
        place: (0, 1),
    };
    let looks = !wish.only_native || may_have_native();
    let chosen = looks.then(|| Provider::choose(&wish)).transpose()?;
    Ok(chosen.flatten().map(|provider| provider.to_string()))
}

/// Collective. All ranks get the transport, or none does.
pub(in crate::transport) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let Environment {
        boot,
        topology,
        options,
        ..
    } = environment;
    let insists = options.link == Link::Fabric;
    let may_choose =
        options.link != Link::Verbs && options.rdma != Rdma::Off && topology.nodes.len() > 1;
    if !insists && (!may_choose || boot.gather(u8::from(may_have_native()))?.contains(&0)) {
        return Ok(None);
    }
    let chosen = Provider::choose(&Wish {
        options,
        spans_hosts: !topology.one_network,
        only_native: !insists,
        place: (
            topology.local_index(topology.rank),
            topology.neighbours().len(),
        ),
    });
    // Verbs can drive Omni-Path too, so a libfabric that lacks the provider may be no loss.
    if !insists && !(boot.gather(u8::from(matches!(chosen, Ok(Some(_)))))?).contains(&1) {
        let cause = chosen.err().map(|cause| cause.to_string());
        let is_for_verbs = options.rdma_device.is_some() || std::fs::exists("/dev/hfi1_0")?;
        if topology.rank == 0 && !is_for_verbs {
            warn(
                cause
                    .as_deref()
                    .unwrap_or("it has no provider for this host's adapters"),
            );
        }
        return Ok(None);
    }
    let none = || io::Error::other("libfabric has none of the providers cxi, efa and opx here");
    match open(environment, chosen.and_then(|it| it.ok_or_else(none))) {
        Err(Error::Start(cause)) if insists => {
            Err(Error::Start(format!("FARSPAN_LINK=fabric, but {cause}")))
        }
        Err(Error::Start(cause)) => {
            (topology.rank == 0).then(|| warn(&cause));
            Ok(None)
        }
        started => Ok(Some(Arc::new(started?))),
    }
}

fn warn(cause: &str) {
    say(&format!(
        "farspan: warning: not using libfabric, because {cause} (FARSPAN_RDMA=off silences this)"
    ));
}

/// Collective. Fails on every rank or on none.
fn open(environment: &Environment, provider: io::Result<Provider>) -> Result<Fabric> {
    let (boot, topology) = (environment.boot, environment.topology);
    let provider = boot.agree(provider.map_err(|cause| Error::Start(cause.to_string())))?;
    let mut name = [0_u8; 32];
    Span::from(&mut name[..]).copy_from(provider.name.as_bytes().into());
    let first = boot.gather(name)?[0];
    boot.agree((first == name).then_some(()).ok_or_else(|| {
        let first = String::from_utf8_lossy(&first);
        let first = first.trim_end_matches('\0');
        Error::Start(format!("the provider is {provider}, and on rank 0 {first}"))
    }))?;

    let mut limit = getrlimit(Resource::Memlock);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Memlock, limit);
    let doing = format!("opening {provider}");
    let opened = Domain::open(provider, boot.size(), RECEIVES)
        .and_then(|mut domain| Ok((domain.name()?, random::<u64>()?, domain)));
    let (mut name, job, domain) = boot.agree(opened.map_err(Error::starting(&doing)))?;

    let all = boot.gather([name.len() as u64, job])?;
    // Only addresses that are text differ in length.
    let longest = all.iter().fold(1, |most, it| most.max(it[0] as usize));
    name.resize(longest, 0);
    let mut names = vec![0; longest * boot.size()];
    boot.all_gather(&name, &mut names)?;
    let queue = Queue::new(domain, names, longest);
    let prepared = Worker::new(queue, all[0][1], topology.rank)
        .and_then(|mut worker| Ok((prepare_trial(&mut worker)?, worker)));
    let (target, worker) = boot.agree(prepared.map_err(Error::starting(&doing)))?;

    let fabric = Fabric::new(environment, worker);
    if topology.nodes.len() > 1 {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            // Other ranks' trials need this one's progress until all have agreed.
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed)
                    && lock(&fabric.worker).poll(&mut Caller::Nobody).is_ok()
                {
                    std::thread::sleep(TRIAL_POLL_GAP);
                }
            });
            let agreed = boot.agree(try_next_node(environment, &fabric, target));
            is_over.store(true, Ordering::Relaxed);
            agreed
        })?;
    }
    Ok(fabric)
}

/// Exposes the job's number under the zero key, and returns memory to read another rank's into.
fn prepare_trial(worker: &mut Worker) -> io::Result<Piece> {
    let Queue {
        domain, buffers, ..
    } = &mut worker.queue;
    let memory = buffers.take_small(domain)?.memory();
    let (source, memory) = (memory.slice(..8), memory.slice(8..16));
    source.copy_from(bytes_of(&worker.job).into());
    let exposed = domain.register(source, FI_REMOTE_READ)?;
    worker.keys.exposed.insert(Key::zeroed(), exposed);
    let key = match domain.provider.capabilities.registers_local {
        true => domain.register(memory, FI_READ)?.descriptor,
        false => 0,
    };
    Ok(Piece { memory, key })
}

/// Fetches a key from the next node by messages, and reads with it, since an open endpoint may lead
/// nowhere. Every rank does, as each may have another adapter.
fn try_next_node(environment: &Environment, fabric: &Fabric, target: Piece) -> Result<()> {
    let next = (fabric.node + 1) % fabric.first_ranks.len();
    let (started, limit) = (Instant::now(), TRIAL_TIME.min(fabric.peer_timeout));
    let read = || {
        let mut endpoint = fabric.connect_direct(next, Waker::noop().clone())?;
        let work = Work {
            verb: Verb::Read,
            local: &[target],
            allocation: Key::zeroed(),
            offset: 0,
        };
        let mut is_posted = false;
        while endpoint.poll()? == 0 {
            if started.elapsed() > limit {
                return Err(io::Error::other(format!("no answer came in {limit:?}")));
            }
            is_posted = is_posted || endpoint.post(work)?;
            std::thread::sleep(TRIAL_POLL_GAP);
        }
        let mut job = [0; 8];
        Span::from(&mut job[..]).copy_from(target.memory);
        match u64::from_ne_bytes(job) == lock(&fabric.worker).job {
            true => Ok(()),
            false => Err(io::Error::other("the wrong bytes came")),
        }
    };
    let node = environment.topology.name_node(next);
    let provider = fabric.provider().unwrap_or_default();
    read().map_err(Error::starting(&format!(
        "reading from {node} through {provider}"
    )))
}
