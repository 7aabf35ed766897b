//! Which ranks share memory, a network stack or cores.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Boot, cores, is_readable, node_file, prepare_descriptors, random, say};
use crate::{Error, Options, Result};

/// Changes whenever the wire protocol, the arena's layout or a start-up record does.
const PROTOCOL_VERSION: u64 = 4;

/// Random bytes that only the job's ranks know.
pub(crate) type Secret = [u8; 32];

/// What a rank finds out about its process. The others get one field at a time, so that none ever
/// holds more than a few words for each rank of the job.
struct RankInfo {
    /// Equal for ranks that run on one kernel. Like the next three, it is a hash.
    machine: u64,
    /// Equal for ranks that reach each other's Unix sockets and loopback. Host names prove nothing.
    host: u64,
    /// Equal for ranks of one machine that have the same host name.
    host_name: u64,
    /// Equal for ranks that can name each other's processes.
    pid_space: u64,
    /// Those that it may run on.
    cores: CpuSet,
    secret: Secret,
}

impl RankInfo {
    fn mine() -> io::Result<Self> {
        prepare_descriptors();
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let on_machine = |name: &[u8]| hasher.hash_one((&boot_id, name));
        let namespace = |kind| {
            let inode = std::fs::metadata(format!("/proc/self/ns/{kind}"))?.ino();
            io::Result::Ok(on_machine(&inode.to_ne_bytes()))
        };
        Ok(Self {
            machine: on_machine(&[]),
            host: namespace("net")?,
            host_name: on_machine(&std::fs::read("/proc/sys/kernel/hostname")?),
            pid_space: namespace("pid")?,
            cores: sched_getaffinity(None)?,
            secret: random()?,
        })
    }
}

/// Collective. Fails if the settings that must be equal are not, and warns of unknown ones.
fn compare_settings(boot: &(dyn Boot + 'static), options: &Options) -> Result<()> {
    let has_unknown = boot.gather(u8::from(!options.unknown_variables.is_empty()))?;
    if has_unknown.iter().position(|&has| has != 0) == Some(boot.rank()) {
        options.warn_of_unknown_variables();
    }
    for (name, value) in [
        (
            "FARSPAN_RANKS_PER_NODE",
            options.ranks_per_node.unwrap_or(0),
        ),
        ("FARSPAN_RDMA", options.rdma as usize),
        ("FARSPAN_LINK", options.link as usize),
        ("FARSPAN_SERVERS", options.servers.unwrap_or(1)),
    ] {
        if let Some(rank) = boot.first_unlike_rank_0(u32::try_from(value).unwrap_or(u32::MAX))? {
            return Err(Error::Start(format!(
                "{name} differs between ranks 0 and {rank}"
            )));
        }
    }
    Ok(())
}

/// Collective. The ranks whose `key` is this one's, ascending.
fn ranks_with(boot: &(dyn Boot + 'static), key: u64) -> Result<Vec<u32>> {
    let all = (0..).zip(boot.gather(key)?);
    Ok(all.filter(|it| it.1 == key).map(|it| it.0).collect())
}

/// Collective. Random bytes from as many of the first ranks as it takes, so that each sends few.
fn share_secret(boot: &(dyn Boot + 'static), mut secret: Secret) -> Result<Secret> {
    let share = secret.len().div_ceil(boot.size());
    let mut all = vec![0; share * boot.size()];
    boot.all_gather(&secret[..share], &mut all)?;
    secret.copy_from_slice(&all[..size_of::<Secret>()]);
    Ok(secret)
}

/// A way to tell whether another process of this machine is alive.
pub(super) enum Process {
    /// For kernels before 5.3. A dead process counts as alive until its parent has reaped it.
    Pid(Pid),
    /// Readable once it has died: a pidfd, or an idle connection to another pid namespace.
    Descriptor(OwnedFd),
}

impl Process {
    fn open(pid: Pid) -> Self {
        prepare_descriptors();
        pidfd_open(pid, PidfdFlags::empty()).map_or(Self::Pid(pid), Self::Descriptor)
    }

    pub(super) fn has_died(&self) -> bool {
        match self {
            Self::Pid(pid) => test_kill_process(*pid) == Err(Errno::SRCH),
            Self::Descriptor(file) => is_readable(file),
        }
    }
}

/// The job's ranks, by node. Nodes are numbered in the order of their first ranks.
pub(crate) struct Topology {
    pub(crate) rank: usize,
    pub(crate) node_of: Arc<[u32]>,
    /// Each node's ranks, ascending.
    pub(crate) nodes: Vec<Vec<u32>>,
    /// Loopback reaches every rank.
    pub(crate) one_network: bool,
    /// The ranks on this machine, of whatever node: they draw on the same memory.
    pub(crate) machine_ranks: usize,
    /// This rank's place among those.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) machine_index: usize,
    /// This machine runs more ranks than they have cores.
    pub(crate) crowded: bool,
    /// The job's cores that no rank may run on, if this rank is a data server and they are more
    /// than the machine's earlier servers need.
    pub(crate) free_cores: Option<CpuSet>,
    /// The node's shared-memory file, which is empty until the arena is made in it.
    pub(crate) node_file: Arc<OwnedFd>,
    /// The ranks on this machine whose death this one has to notice, since the launcher may not.
    pub(super) watched: Arc<[(usize, Process)]>,
    pub(crate) secret: Secret,
}

impl Topology {
    /// Collective.
    pub(crate) fn discover(boot: &(dyn Boot + 'static), options: &Options) -> Result<Self> {
        // This exchange must stay the first and keep its form, so that any two versions meet here.
        let versions = boot.gather(PROTOCOL_VERSION)?;
        if let Some(rank) = versions.iter().position(|&version| version != versions[0]) {
            return Err(Error::Start(format!(
                "rank 0 speaks protocol version {} but rank {rank} speaks version {}: build all \
                 ranks with the same farspan",
                versions[0], versions[rank]
            )));
        }
        drop(versions);
        let mine =
            boot.agree(RankInfo::mine().map_err(Error::starting("identifying this host")))?;
        compare_settings(boot, options)?;

        let (rank, most) = (boot.rank(), options.ranks_per_node.unwrap_or(usize::MAX));
        let hosts = boot.gather(mine.host)?;
        let (wanted_nodes, wanted_node_of) = group(&hosts, most);
        let wanted = &wanted_nodes[wanted_node_of[rank] as usize];
        drop(wanted_node_of);
        let shared = node_file::share(boot, wanted)?;
        let host_names = boot.gather(mine.host_name)?;
        if rank == 0 && most > 1 {
            warn_if_separated(&hosts, &host_names, &wanted_nodes, &shared);
        }
        let one_network = hosts.iter().all(|&host| host == mine.host);
        drop((hosts, host_names, wanted_nodes));
        let (nodes, node_of) = group(shared.first_ranks, usize::MAX);

        let (machine, pid_space) = (
            ranks_with(boot, mine.machine)?,
            ranks_with(boot, mine.pid_space)?,
        );
        let later = pid_space.iter().find(|&&other| other as usize > rank);
        let next = *later.unwrap_or(&pid_space[0]) as usize;
        // It is 0 if the launcher notices the process's death by itself.
        let pid = boot.broadcast(next, u32::from(!boot.is_supervised()) * std::process::id())?;
        let next = Pid::from_raw(pid as i32)
            .filter(|_| next != rank)
            .map(|pid| (next, Process::open(pid)));
        let hidden = (shared.connections.into_iter())
            .filter(|&(other, _)| !pid_space.contains(&(other as u32)))
            .map(|(other, socket)| (other, Process::Descriptor(socket)));
        let taken = cores::union(boot, &machine, &mine.cores)?;
        let serves = |&&rank: &&u32| {
            let ranks = nodes[node_of[rank as usize] as usize].iter();
            ranks
                .take(options.servers.unwrap_or(1))
                .any(|&it| it == rank)
        };
        let server = (machine.iter().filter(serves)).position(|&it| it as usize == rank);
        let is_enough = |free: &CpuSet| server.is_some_and(|at| at < free.count() as usize);
        Ok(Self {
            rank,
            node_of: node_of.into(),
            nodes,
            one_network,
            machine_ranks: machine.len(),
            machine_index: machine.partition_point(|&other| (other as usize) < rank),
            crowded: machine.len() > taken.count() as usize,
            free_cores: cores::free(&taken).filter(is_enough),
            watched: next.into_iter().chain(hidden).collect(),
            node_file: Arc::new(shared.file),
            secret: share_secret(boot, mine.secret)?,
        })
    }

    pub(crate) fn node(&self) -> usize {
        self.node_of[self.rank] as usize
    }

    /// The ranks of this rank's node.
    pub(crate) fn neighbours(&self) -> &[u32] {
        &self.nodes[self.node()]
    }

    /// Where `rank` stands among the ranks of its node.
    pub(crate) fn local_index(&self, rank: usize) -> usize {
        self.nodes[self.node_of[rank] as usize].partition_point(|&other| (other as usize) < rank)
    }

    /// For messages: "node 1 (ranks 2, 3)".
    pub(crate) fn name_node(&self, node: usize) -> String {
        format!(
            "node {node} ({})",
            name_ranks(self.nodes[node].iter().map(|&rank| rank as usize))
        )
    }
}

/// Puts ranks with equal keys into nodes of at `most` ranks. Returns each node's ranks, and each
/// rank's node.
fn group(keys: impl IntoIterator<Item: Hash + Eq>, most: usize) -> (Vec<Vec<u32>>, Vec<u32>) {
    let (mut nodes, mut node_of) = (Vec::<Vec<u32>>::new(), Vec::new());
    let mut filling = HashMap::new();
    for (rank, key) in (0..).zip(keys) {
        let node = filling.entry(key).or_insert(nodes.len());
        if nodes.get(*node).is_none_or(|ranks| ranks.len() == most) {
            *node = nodes.len();
            nodes.push(Vec::new());
        }
        nodes[*node].push(rank);
        node_of.push(*node as u32);
    }
    nodes.iter_mut().for_each(Vec::shrink_to_fit);
    (nodes, node_of)
}

/// Warns, once, if ranks that the user takes to be on one host have become separate nodes.
fn warn_if_separated(
    hosts: &[u64],
    host_names: &[u64],
    wanted_nodes: &[Vec<u32>],
    shared: &node_file::NodeFile,
) {
    let pair_that_differs = |groups: &[Vec<u32>], key: &dyn Fn(usize) -> u64| {
        groups.iter().find_map(|ranks| {
            let differs = |&&rank: &&u32| key(rank as usize) != key(ranks[0] as usize);
            Some((ranks[0], *ranks.iter().find(differs)?))
        })
    };
    let without_file = pair_that_differs(wanted_nodes, &|rank| shared.first_ranks[rank].into());
    let without_network = pair_that_differs(&group(host_names, usize::MAX).0, &|rank| hosts[rank]);
    let ((first, other), cause) = match (without_file.zip(shared.failure), without_network) {
        (Some((pair, cause)), _) => (pair, format!("a Unix socket cannot pass it: {cause}")),
        (None, Some(pair)) => (pair, "they are in different network namespaces".to_owned()),
        (None, None) => return,
    };
    say(&format!(
        "farspan: warning: ranks {first} and {other} are on one host but cannot share memory, \
         because {cause}. All such ranks become separate nodes, which is slower"
    ));
}

/// For messages: "rank 2", or "ranks 2, 3, 5", cut short when there are many.
pub(crate) fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks = ranks.into_iter();
    let named: Vec<String> = ranks
        .by_ref()
        .take(8)
        .map(|rank| rank.to_string())
        .collect();
    match (named.len(), ranks.count()) {
        (1, _) => format!("rank {}", named[0]),
        (_, 0) => format!("ranks {}", named.join(", ")),
        (_, more) => format!("ranks {} and {more} more", named.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_has_died_before_it_is_reaped() {
        use rustix::process::{WaitId, WaitIdOptions, waitid};
        let mut child = (std::process::Command::new("sleep").arg("60").spawn()).unwrap();
        let pid = Pid::from_child(&child);
        let process = Process::open(pid);
        assert!(!process.has_died());
        child.kill().unwrap();
        waitid(
            WaitId::Pid(pid),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )
        .unwrap();
        assert!(process.has_died());
        child.wait().unwrap();
    }

    #[test]
    fn interleaved_hosts_split_into_runs() {
        let (nodes, node_of) = group([0, 1, 0, 1, 0], 2);
        assert_eq!(nodes, [vec![0, 2], vec![1, 3], vec![4]]);
        assert_eq!(node_of, [0, 1, 0, 1, 2]);
    }
}
