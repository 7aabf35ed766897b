//! Agreeing at start-up whether the job uses verbs, and on which ports.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use super::Verbs;
use super::budget::Budget;
use super::calls::{self, Call, Caller, LOOK_UP_TRIAL};
use super::device::{Access, Domain};
use super::direct::DirectShared;
use super::exposure::Exposures;
use super::handshake::Connector;
use super::port::{Port, Ports};
use super::target::{Rail, Target};
use super::worker::SharedWorker;
use crate::boot::{Admission, Backoff, Service, say};
use crate::transport::{Backlog, Environment, Transport, Verb};
use crate::{Error, Link, Rdma, Result};

/// How long the trial of the nearest ports waits for an answer. Giving up too soon only costs speed.
const NEAREST_PATIENCE: Duration = Duration::from_secs(2);

/// Collective. All ranks get the transport, or none does.
pub(in crate::transport) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let Environment {
        boot,
        topology,
        options,
        ..
    } = environment;
    let insisting = match (options.rdma, options.link) {
        (Rdma::Require, _) => Some("FARSPAN_RDMA=require"),
        (_, Link::Verbs) => Some("FARSPAN_LINK=verbs"),
        (Rdma::Auto, _) if topology.nodes.len() > 1 => None,
        _ => return Ok(None),
    };
    let ports = boot.agree(Ports::find(options, topology.local_index(topology.rank)))?;
    let has_device = ports.as_ref().err().is_none_or(|none| none.has_device);
    let any_device = boot.gather(u8::from(has_device))?.contains(&1);
    let ports = boot.agree(ports.map_err(|none| Error::Start(none.cause)));
    match (ports.and_then(|it| choose(environment, &it)), insisting) {
        (Err(Error::Start(cause)), Some(setting)) => {
            Err(Error::Start(format!("{setting}, but {cause}")))
        }
        (Err(Error::Start(cause)), None) => {
            if any_device && topology.rank == 0 {
                say(&format!(
                    "farspan: warning: not using RDMA, because {cause} (FARSPAN_RDMA=off silences this)"
                ));
            }
            Ok(None)
        }
        (started, _) => Ok(Some(Arc::new(started?))),
    }
}

/// Collective. Starts on the ranks' nearest ports, or on one for each node if that fails, as it
/// does where the ports are on separate subnets.
fn choose(environment: &Environment, ports: &Ports) -> Result<Verbs> {
    let differs = u8::from(ports.nearest.id() != ports.common.id());
    let mut warning = None;
    if environment.boot.gather(differs)?.contains(&1) {
        // A service of its own keeps late calls of this attempt from the next.
        let service = Service::named("verbs-n");
        match start_on(
            environment,
            &ports.nearest,
            ports,
            service,
            NEAREST_PATIENCE,
        ) {
            Err(Error::Start(cause)) => warning = Some(cause),
            outcome => return outcome,
        }
    }
    let (service, patience) = (Service::named("verbs"), environment.options.silence_limit());
    let verbs = start_on(environment, &ports.common, ports, service, patience)?;
    if let Some(cause) = warning.filter(|_| environment.topology.rank == 0) {
        say(&format!(
            "farspan: warning: using one RDMA port on each node, not each rank's nearest, because \
             {cause} (FARSPAN_RDMA_DEVICE silences this)"
        ));
    }
    Ok(verbs)
}

/// Collective. Starts with `own` as this rank's port.
fn start_on(
    environment: &Environment,
    own: &Port,
    ports: &Ports,
    service: Service,
    trial_patience: Duration,
) -> Result<Verbs> {
    let (boot, topology) = (environment.boot, environment.topology);
    let ids = boot.gather(own.id())?;
    let neighbours = || topology.neighbours().iter().map(|&rank| rank as usize);
    // The first rank serves each neighbour's memory through the neighbour's port, if it has that.
    let (mut used, mut rail_of) = (vec![own], HashMap::new());
    for rank in neighbours().filter(|_| topology.local_index(topology.rank) == 0) {
        let is_its = |port: &&Port| port.id() == ids[rank];
        if !used.iter().any(is_its) {
            used.extend(ports.all.iter().find(is_its));
        }
        rail_of.insert(rank, used.iter().position(is_its).unwrap_or(0));
    }
    let all = boot.gather([used.len() as u8, own.is_adapter().into()])?;
    let rails: Vec<u8> = all.iter().map(|&[rails, _]| rails).collect();
    let are_all_adapters = all.iter().all(|&[_, is_adapter]| is_adapter != 0);
    let opened = open(
        environment,
        &used,
        rail_of,
        &rails,
        service,
        are_all_adapters,
    );
    let verbs = boot.agree(opened.map_err(|cause| Error::Start(cause.to_string())))?;

    let next = (verbs.node + 1) % topology.nodes.len();
    let is_port_s_first = neighbours().find(|&rank| ids[rank] == own.id()) == Some(topology.rank);
    let tried =
        (is_port_s_first && next != verbs.node).then(|| try_node(&verbs, next, trial_patience));
    let doing = format!("reading from {} by RDMA", topology.name_node(next));
    boot.agree(tried.transpose().map_err(Error::starting(&doing)))?;
    Ok(verbs)
}

/// `ports` starts with the rank's own, and `rails` has every rank's number of them.
fn open(
    environment: &Environment,
    ports: &[&Port],
    rail_of: HashMap<usize, usize>,
    rails: &[u8],
    service: Service,
    are_all_adapters: bool,
) -> io::Result<Verbs> {
    let (topology, control) = (environment.topology, environment.control.clone());
    let spare_bytes = Arc::new(AtomicUsize::new(0));
    let domains = ports
        .iter()
        .map(|&port| Domain::new(port.clone(), spare_bytes.clone()));
    let domains = domains.collect::<io::Result<Vec<_>>>()?;
    let most_rails = rails.iter().copied().max().unwrap_or(1);
    let budget = Budget::new(environment, &domains, most_rails.into())?;
    spare_bytes.store(budget.spare_bytes, Relaxed);

    let (domain, patience) = (domains[0].clone(), environment.options.silence_limit());
    let worker = (budget.pools.as_ref()).map(|pools| SharedWorker::new(&domain, pools));
    let serving = domains.iter().filter(|_| !rail_of.is_empty());
    let target = Arc::new(Target {
        rails: serving.map(Rail::new).collect::<io::Result<_>>()?,
        rail_of,
        exposures: Exposures::new(environment.arena.clone()),
        admission: Admission::new(budget.planned.accepted, budget.possible.accepted),
        patience,
        worker: worker.transpose()?.unwrap_or_default(),
        backlog: Backlog::new(),
        served: Default::default(),
        next_number: Default::default(),
    });
    // Weak, so that a job which goes on without these ports lets go of them.
    let weak = Arc::downgrade(&target);
    control.on_call(service, move |rank, call| {
        let target = weak.upgrade().ok_or(io::ErrorKind::NotConnected.into());
        calls::encode(target.and_then(|target| target.answer(rank, call)))
    });
    let caller = Arc::new(Caller { control, service });
    let first_ranks = topology.nodes.iter().map(|ranks| ranks[0]);
    Ok(Verbs {
        connector: Connector {
            caller: caller.clone(),
            admission: Admission::new(budget.planned.opened, budget.possible.opened),
            backoff: Backoff::new(environment.boot.size()),
            patience,
        },
        direct: Arc::new(DirectShared {
            caller,
            keys: Default::default(),
            scratch: domain.allocate(1, Access::Local)?,
        }),
        domain,
        target,
        nodes: first_ranks.map(|it| (it, rails[it as usize])).collect(),
        node: topology.node(),
        most_opened: budget.bound.opened,
        are_all_adapters,
    })
}

/// Reads a byte through each rail of `node`, since an active port may lead nowhere. If every port
/// reaches every rail of the next node, all are on one network.
fn try_node(verbs: &Verbs, node: usize, patience: Duration) -> io::Result<()> {
    let pause = || std::thread::sleep(Duration::from_micros(200));
    let (to, waker) = (verbs.first_rank_and_rails(node), || Waker::noop().clone());
    let connector = Connector {
        patience,
        backoff: Backoff::new(1),
        ..verbs.connector.clone()
    };
    let (mut connecting, completions) = connector.connect_direct(&verbs.domain, to, waker())?;
    let link = loop {
        match connecting.advance()? {
            Some(link) => break link,
            None => pause(),
        }
    };
    for (rail, queue) in (0..).zip(&mut link.pairs.queues) {
        let byte = (connector.caller).ask(to.0, Call::numbered(LOOK_UP_TRIAL, rail), &[], waker());
        let byte = byte.recv().map_err(io::Error::other)??;
        queue.push_rdma(Verb::Read, &[verbs.direct.scratch.piece(0, 1)], byte);
        queue.post(true)?;
    }
    // The adapter ends a read in an error if nothing answers.
    while link.pairs.queues.iter().any(|queue| queue.in_flight() > 0) {
        pause();
        link.reap(&completions)?;
    }
    Ok(())
}
