//! Which ranks share memory, a network stack or cores.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{Boot, is_readable, node_file, prepare_descriptors, random, say};
use crate::{Error, Options, Result};

/// Changes whenever the wire protocol, the arena's layout or a start-up record does.
const PROTOCOL_VERSION: u64 = 3;

/// Random bytes that only the job's ranks know.
pub(crate) type Secret = [u8; 32];

/// Ranks with equal ids reach each other's Unix sockets and loopback. Host names prove nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
struct HostId {
    /// The kernel's boot id.
    kernel: [u64; 2],
    network_namespace: u64,
}

/// What each rank tells all others at start-up.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankInfo {
    host: HostId,
    host_name_hash: u64,
    pid_namespace: u64,
    /// 0 if the launcher notices this process's death by itself.
    pid: u32,
    /// How many of its `FARSPAN_` variables are unknown.
    unknown_variables: u32,
    cores: [u64; 16],
    /// The settings that must be equal, in the order of `SHARED_SETTINGS`.
    settings: [u64; 4],
    secret: Secret,
}

const SHARED_SETTINGS: [&str; 4] = [
    "FARSPAN_RANKS_PER_NODE",
    "FARSPAN_RDMA",
    "FARSPAN_LINK",
    "FARSPAN_SERVERS",
];

impl RankInfo {
    fn mine(boot: &dyn Boot, options: &Options) -> io::Result<Self> {
        prepare_descriptors();
        let mut host_name = DefaultHasher::new();
        std::fs::read("/proc/sys/kernel/hostname")?.hash(&mut host_name);
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let kernel = u128::from_str_radix(&boot_id.trim().replace('-', ""), 16);
        let namespace = |kind| std::fs::metadata(format!("/proc/self/ns/{kind}"));
        let mut mine = Self {
            host: HostId {
                kernel: bytemuck::cast(kernel.map_err(io::Error::other)?),
                network_namespace: namespace("net")?.ino(),
            },
            host_name_hash: host_name.finish(),
            pid_namespace: namespace("pid")?.ino(),
            pid: u32::from(!boot.is_supervised()) * std::process::id(),
            unknown_variables: options.unknown_variables.len() as u32,
            settings: [
                options.ranks_per_node.unwrap_or(0) as u64,
                options.rdma as u64,
                options.link as u64,
                options.servers.unwrap_or(1) as u64,
            ],
            secret: random()?,
            cores: [0; 16],
        };
        let allowed = sched_getaffinity(None)?;
        for core in (0..CpuSet::MAX_CPU.min(1024)).filter(|&core| allowed.is_set(core)) {
            mine.cores[core / 64] |= 1 << (core % 64);
        }
        Ok(mine)
    }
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
    pub(crate) node_of: Vec<u32>,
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
        let mine = RankInfo::mine(boot, options).map_err(Error::starting("identifying this host"));
        let all = boot.gather(boot.agree(mine)?)?;
        if all.iter().position(|one| one.unknown_variables > 0) == Some(boot.rank()) {
            options.warn_of_unknown_variables();
        }
        for (at, name) in SHARED_SETTINGS.iter().enumerate() {
            if let Some(rank) = all
                .iter()
                .position(|one| one.settings[at] != all[0].settings[at])
            {
                return Err(Error::Start(format!(
                    "{name} differs between ranks 0 and {rank}"
                )));
            }
        }

        let (rank, most) = (boot.rank(), options.ranks_per_node.unwrap_or(usize::MAX));
        let (wanted_nodes, wanted_node_of) = group(all.iter().map(|one| one.host), most);
        let shared = node_file::share(boot, &wanted_nodes[wanted_node_of[rank] as usize])?;
        let (nodes, node_of) = group(&shared.first_ranks, usize::MAX);
        if rank == 0 && most > 1 {
            warn_if_separated(&all, &wanted_nodes, &shared);
        }

        let here = all[rank].host;
        let same_machine = || all.iter().filter(|one| one.host.kernel == here.kernel);
        let cores_in = |word: usize| same_machine().fold(0, |bits, one| bits | one.cores[word]);
        let cores: u32 = (0..16).map(|word| cores_in(word).count_ones()).sum();
        let pid_space = |rank: usize| (all[rank].host.kernel, all[rank].pid_namespace);
        let next = (rank + 1..all.len())
            .chain(0..rank)
            .find(|&other| pid_space(other) == pid_space(rank))
            .and_then(|next| Some((next, Process::open(Pid::from_raw(all[next].pid as i32)?))));
        let hidden = (shared.connections.into_iter())
            .filter(|&(other, _)| pid_space(other) != pid_space(rank))
            .map(|(other, socket)| (other, Process::Descriptor(socket)));
        Ok(Self {
            rank,
            node_of,
            nodes,
            one_network: all.iter().all(|one| one.host == here),
            machine_ranks: same_machine().count(),
            machine_index: all[..rank]
                .iter()
                .filter(|one| one.host.kernel == here.kernel)
                .count(),
            crowded: same_machine().count() > cores as usize,
            watched: next.into_iter().chain(hidden).collect(),
            node_file: Arc::new(shared.file),
            secret: all[0].secret,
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
    (nodes, node_of)
}

/// Warns, once, if ranks that the user takes to be on one host have become separate nodes.
fn warn_if_separated(all: &[RankInfo], wanted_nodes: &[Vec<u32>], shared: &node_file::NodeFile) {
    let pair_that_differs = |groups: &[Vec<u32>], key: &dyn Fn(usize) -> u64| {
        groups.iter().find_map(|ranks| {
            let differs = |&&rank: &&u32| key(rank as usize) != key(ranks[0] as usize);
            Some((ranks[0], *ranks.iter().find(differs)?))
        })
    };
    let names = all.iter().map(|one| (one.host.kernel, one.host_name_hash));
    let without_file = pair_that_differs(wanted_nodes, &|rank| shared.first_ranks[rank].into());
    let without_network = pair_that_differs(&group(names, usize::MAX).0, &|rank| {
        all[rank].host.network_namespace
    });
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
