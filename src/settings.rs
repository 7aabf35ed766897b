//! The settings, and the one place that reads them from the environment.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use crate::boot::{lock, say};
use crate::{Error, Result};

/// The most ranks that the built-in launcher starts.
pub(crate) const MAX_LOCAL_RANKS: usize = 4096;

const PORT_RANGE: &str = "LOW-HIGH, such as 50000-50100, with 1 <= LOW <= HIGH <= 65535";

const PARTITION_KEY: &str = "a partition key from 0x1 to 0xffff, other than 0x8000";
const SERVICE_LEVEL: &str = "a number from 0 to 15";

/// The names of the variables that [`Options::from_env`] has looked for.
static KNOWN_VARIABLES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

/// What follows `FARSPAN_` in variables that are no settings and no mistakes either: the
/// launcher's, the tests', and those by which module systems describe an installation.
const OTHER_VARIABLES: [&str; 12] = [
    "LAUNCHED", "TEST_", "FUZZ_", "STRESS_", "ROOT", "HOME", "DIR", "PREFIX", "VERSION", "BIN",
    "LIB", "INC",
];

/// Whether puts and gets between nodes use RDMA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rdma {
    /// Use it if every node can.
    #[default]
    Auto,
    /// Never use it.
    Off,
    /// Fail at start-up unless every node can.
    Require,
}

/// What carries requests to the data servers of other nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// libfabric on Slingshot, EFA and Omni-Path, else verbs where RDMA is in use, else TCP.
    #[default]
    Auto,
    /// TCP sockets.
    Tcp,
    /// Verbs send and receive. Needs the `rdma` feature.
    Verbs,
    /// MPI messages. Needs the `mpi` feature and `MPI_THREAD_MULTIPLE`, and has to poll.
    Mpi,
    /// libfabric, which then carries RDMA too. Needs the `fabric` feature.
    Fabric,
}

/// The settings of a job. Each has an environment variable, which [`Options::from_env`] reads.
///
/// ```no_run
/// farspan::Options::from_env()?.ranks(4).run(|world| world.barrier())?;
/// # Ok::<(), farspan::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use]
pub struct Options {
    pub(crate) ranks: Option<usize>,
    pub(crate) ranks_per_node: Option<usize>,
    pub(crate) rdma: Rdma,
    pub(crate) rdma_device: Option<String>,
    pub(crate) rdma_gid_index: Option<u8>,
    pub(crate) rdma_pkey: Option<u16>,
    pub(crate) rdma_sl: Option<u8>,
    pub(crate) rdma_traffic_class: Option<u8>,
    pub(crate) rdma_crossover: Option<usize>,
    pub(crate) link: Link,
    pub(crate) interface: Option<String>,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    pub(crate) servers: Option<usize>,
    connections: Option<usize>,
    pub(crate) server_delay: Option<Duration>,
    pub(crate) stats: bool,
    pub(crate) timeout: Option<Duration>,
    /// In seconds.
    peer_timeout: Option<usize>,
    pub(crate) check_races: bool,
    pub(crate) trace: Option<PathBuf>,
    /// In MiB.
    trace_limit: Option<usize>,
    /// The program's standard, unlike this library, does not order blocking writes to one target.
    pub(crate) weak_order: bool,
    /// Ranges of the program's that move into the arena at the start.
    pub(crate) globals: Vec<std::ops::Range<usize>>,
    /// Without a launcher or `ranks`, the job has one rank rather than one for each core.
    pub(crate) alone_by_default: bool,
    /// The `FARSPAN_` variables in the environment that mean nothing.
    pub(crate) unknown_variables: Vec<String>,
}

impl Options {
    /// The defaults, changed by whichever `FARSPAN_*` variables are set and not empty.
    pub fn from_env() -> Result<Self> {
        let rdma = [
            ("auto", Rdma::Auto),
            ("off", Rdma::Off),
            ("require", Rdma::Require),
        ];
        let links = [
            ("auto", Link::Auto),
            ("tcp", Link::Tcp),
            ("verbs", Link::Verbs),
            ("mpi", Link::Mpi),
            ("fabric", Link::Fabric),
        ];
        Ok(Self {
            ranks: count("FARSPAN_RANKS")?,
            ranks_per_node: count("FARSPAN_RANKS_PER_NODE")?,
            rdma: choice("FARSPAN_RDMA", &rdma)?,
            rdma_device: text("FARSPAN_RDMA_DEVICE"),
            rdma_gid_index: parsed(
                "FARSPAN_RDMA_GID_INDEX",
                "a number from 0 to 255",
                |value| value.parse().ok(),
            )?,
            rdma_pkey: parsed("FARSPAN_RDMA_PKEY", PARTITION_KEY, |value| {
                match value.to_lowercase().strip_prefix("0x") {
                    Some(digits) => u16::from_str_radix(digits, 16).ok(),
                    None => value.parse().ok(),
                }
            })?,
            rdma_sl: parsed("FARSPAN_RDMA_SL", SERVICE_LEVEL, |value| value.parse().ok())?,
            rdma_traffic_class: parsed(
                "FARSPAN_RDMA_TRAFFIC_CLASS",
                "a number from 0 to 255",
                |value| value.parse().ok(),
            )?,
            rdma_crossover: parsed(
                "FARSPAN_RDMA_CROSSOVER",
                "a whole number of bytes",
                |value| value.parse().ok(),
            )?,
            link: choice("FARSPAN_LINK", &links)?,
            interface: text("FARSPAN_INTERFACE"),
            ports: parsed("FARSPAN_PORTS", PORT_RANGE, |value| {
                let (low, high) = value.split_once('-')?;
                Some(low.parse().ok()?..=high.parse().ok()?)
            })?,
            servers: count("FARSPAN_SERVERS")?,
            connections: count("FARSPAN_CONNECTIONS")?,
            server_delay: seconds("FARSPAN_SERVER_DELAY")?,
            stats: choice("FARSPAN_STATS", &[("0", false), ("1", true)])?,
            timeout: seconds("FARSPAN_TIMEOUT")?,
            peer_timeout: count("FARSPAN_PEER_TIMEOUT")?,
            check_races: choice("FARSPAN_CHECK", &[("off", false), ("races", true)])?,
            trace: variable("FARSPAN_TRACE").map(PathBuf::from),
            trace_limit: count("FARSPAN_TRACE_LIMIT")?,
            weak_order: false,
            globals: Vec::new(),
            alone_by_default: false,
            // This comes last, when all known variables have been looked for.
            unknown_variables: unknown_variables(),
        })
    }

    pub(crate) fn warn_of_unknown_variables(&self) {
        for name in &self.unknown_variables {
            let distance = |known: &&str| strsim::osa_distance(&name.to_uppercase(), known);
            let nearest = lock(&KNOWN_VARIABLES).iter().copied().min_by_key(distance);
            say(&format!(
                "farspan: warning: {name} is not a setting, and is ignored: did you mean {}?",
                nearest.unwrap_or_default()
            ));
        }
    }

    /// `FARSPAN_RANKS`: how many ranks the built-in launcher starts. Default: one for each core.
    pub fn ranks(mut self, ranks: usize) -> Self {
        self.ranks = Some(ranks);
        self
    }

    /// `FARSPAN_RANKS_PER_NODE`: treats each run of this many ranks on a host as its own node.
    pub fn ranks_per_node(mut self, ranks: usize) -> Self {
        self.ranks_per_node = Some(ranks);
        self
    }

    /// `FARSPAN_RDMA`: whether puts and gets between nodes use RDMA.
    pub fn rdma(mut self, rdma: Rdma) -> Self {
        self.rdma = rdma;
        self
    }

    /// `FARSPAN_RDMA_DEVICE`: the device to use, as in `mlx5_0`, or its port, as in `mlx5_0:2`.
    /// With libfabric it names the domain, as in `cxi1`.
    pub fn rdma_device(mut self, name: impl Into<String>) -> Self {
        self.rdma_device = Some(name.into());
        self
    }

    /// `FARSPAN_RDMA_GID_INDEX`: which of the port's addresses to use.
    pub fn rdma_gid_index(mut self, index: u8) -> Self {
        self.rdma_gid_index = Some(index);
        self
    }

    /// `FARSPAN_RDMA_PKEY`: the partition of the verbs connections, with or without the bit for
    /// full membership. Default: the first in the port's table.
    pub fn rdma_pkey(mut self, key: u16) -> Self {
        self.rdma_pkey = Some(key);
        self
    }

    /// `FARSPAN_RDMA_SL`: the service level of the verbs connections, from 0 to 15. Default: 0.
    pub fn rdma_sl(mut self, level: u8) -> Self {
        self.rdma_sl = Some(level);
        self
    }

    /// `FARSPAN_RDMA_TRAFFIC_CLASS`: the traffic class of the verbs connections. On RoCE it is
    /// four times the DSCP value, plus the ECN bits. Default: 0.
    pub fn rdma_traffic_class(mut self, class: u8) -> Self {
        self.rdma_traffic_class = Some(class);
        self
    }

    /// `FARSPAN_RDMA_CROSSOVER`: rows of at least this many bytes go by RDMA however many they are.
    /// More than 8 shorter ones go packed through the server. Default: 1024.
    pub fn rdma_crossover(mut self, bytes: usize) -> Self {
        self.rdma_crossover = Some(bytes);
        self
    }

    /// `FARSPAN_LINK`: what carries requests to the data servers.
    pub fn link(mut self, link: Link) -> Self {
        self.link = link;
        self
    }

    /// `FARSPAN_INTERFACE`: the only network interface to use when the job spans hosts.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.interface = Some(name.into());
        self
    }

    /// `FARSPAN_PORTS`: the TCP ports that ranks may listen on. Default: any free one.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = Some(ports);
        self
    }

    /// `FARSPAN_SERVERS`: data-server threads on each node, at most one a rank. Default: 1.
    pub fn servers(mut self, threads: usize) -> Self {
        self.servers = Some(threads);
        self
    }

    /// `FARSPAN_CONNECTIONS`: the most sockets, and the most queue pairs, that a node has for
    /// transfers. The device and the limits may allow fewer. Default: 65536.
    pub fn connections(mut self, most: usize) -> Self {
        self.connections = Some(most);
        self
    }

    /// The value of `connections`.
    pub(crate) fn node_connections(&self) -> usize {
        self.connections.unwrap_or(1 << 16)
    }

    /// `FARSPAN_SERVER_DELAY`: makes servers pause before each write, to expose a missing fence.
    pub fn server_delay(mut self, delay: Duration) -> Self {
        self.server_delay = Some(delay).filter(|delay| !delay.is_zero());
        self
    }

    /// `FARSPAN_STATS`: counts operations, and prints the counts when the job ends.
    pub fn stats(mut self, on: bool) -> Self {
        self.stats = on;
        self
    }

    /// `FARSPAN_TIMEOUT`: ends the job when a wait makes no progress for this long. Zero is off.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit).filter(|limit| !limit.is_zero());
        self
    }

    /// `FARSPAN_PEER_TIMEOUT`: how long another host may send no packet at all before it counts as
    /// lost, in whole seconds from 2 to a day. A slow or stopped rank is not silent. Default: 60.
    pub fn peer_timeout(mut self, limit: Duration) -> Self {
        self.peer_timeout = Some(limit.as_secs() as usize);
        self
    }

    /// The value of `peer_timeout`.
    pub(crate) fn silence_limit(&self) -> Duration {
        Duration::from_secs(self.peer_timeout.unwrap_or(60) as u64)
    }

    /// `FARSPAN_CHECK=races`: reports accesses that nothing orders, and then fails the job.
    pub fn check_races(mut self, on: bool) -> Self {
        self.check_races = on;
        self
    }

    /// `FARSPAN_TRACE`: writes a timeline in Chrome's trace format to `file` when the job ends.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.trace = Some(file.into());
        self
    }

    /// `FARSPAN_TRACE_LIMIT`: the size of the timeline's events, which the ranks share equally.
    /// Default: 64.
    pub fn trace_limit(mut self, mebibytes: usize) -> Self {
        self.trace_limit = Some(mebibytes);
        self
    }

    /// The value of `trace_limit`.
    pub(crate) fn trace_bytes(&self) -> usize {
        self.trace_limit.unwrap_or(64) << 20
    }

    /// Refuses what the builder's types let through.
    pub(crate) fn check(&self) -> Result<()> {
        let counts = [
            ("FARSPAN_RANKS", self.ranks, MAX_LOCAL_RANKS),
            (
                "FARSPAN_RANKS_PER_NODE",
                self.ranks_per_node,
                u32::MAX as usize,
            ),
            ("FARSPAN_SERVERS", self.servers, MAX_LOCAL_RANKS),
            ("FARSPAN_CONNECTIONS", self.connections, 1 << 24),
            ("FARSPAN_TRACE_LIMIT", self.trace_limit, 1 << 20),
        ];
        for (name, value, most) in counts {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(bad(
                    name,
                    value.to_string(),
                    &format!("a number from 1 to {most}"),
                ));
            }
        }
        if let Some(ports) = (self.ports.as_ref()).filter(|it| it.is_empty() || it.contains(&0)) {
            let value = format!("{}-{}", ports.start(), ports.end());
            return Err(bad("FARSPAN_PORTS", value, PORT_RANGE));
        }
        if let Some(key) = self.rdma_pkey.filter(|key| key & 0x7fff == 0) {
            return Err(bad("FARSPAN_RDMA_PKEY", format!("{key:#x}"), PARTITION_KEY));
        }
        if let Some(level) = self.rdma_sl.filter(|&level| level > 15) {
            return Err(bad("FARSPAN_RDMA_SL", level.to_string(), SERVICE_LEVEL));
        }
        if let Some(delay) = self.server_delay.filter(|delay| delay.as_secs() > 86_400) {
            let value = delay.as_secs().to_string();
            return Err(bad("FARSPAN_SERVER_DELAY", value, "at most 86400 seconds"));
        }
        let seconds = self.silence_limit().as_secs();
        if !(2..=86_400).contains(&seconds) {
            let expected = "a whole number of seconds from 2 to 86400";
            return Err(bad("FARSPAN_PEER_TIMEOUT", seconds.to_string(), expected));
        }
        Ok(())
    }
}

fn bad(name: &'static str, value: String, expected: &str) -> Error {
    Error::Setting {
        name,
        value,
        expected: expected.to_owned(),
    }
}

fn unknown_variables() -> Vec<String> {
    let is_unknown = |name: &String| {
        let is_other = |rest: &str| OTHER_VARIABLES.iter().any(|start| rest.starts_with(start));
        (name.to_uppercase().strip_prefix("FARSPAN_")).is_some_and(|rest| !is_other(rest))
            && !lock(&KNOWN_VARIABLES).contains(name.as_str())
    };
    let set = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let names = set.map(|(name, _)| name.to_string_lossy().into_owned());
    names.filter(is_unknown).collect()
}

fn variable(name: &'static str) -> Option<OsString> {
    lock(&KNOWN_VARIABLES).insert(name);
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn text(name: &'static str) -> Option<String> {
    let value = variable(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

fn parsed<T>(
    name: &'static str,
    expected: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>> {
    text(name)
        .map(|value| parse(&value).ok_or_else(|| bad(name, value, expected)))
        .transpose()
}

fn count(name: &'static str) -> Result<Option<usize>> {
    parsed(name, "a whole number from 1 up", |value| {
        value.parse().ok().map(NonZeroUsize::get)
    })
}

fn seconds(name: &'static str) -> Result<Option<Duration>> {
    let parse = |value: &str| Duration::try_from_secs_f64(value.parse().ok()?).ok();
    let seconds = parsed(
        name,
        "a number of seconds, such as 30 or 0.5, or 0 for none",
        parse,
    )?;
    Ok(seconds.filter(|seconds| !seconds.is_zero()))
}

fn choice<T: Copy + Default>(name: &'static str, choices: &[(&str, T)]) -> Result<T> {
    let words: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
    let find = |value: &str| {
        choices
            .iter()
            .find(|choice| choice.0.eq_ignore_ascii_case(value))
    };
    let found = parsed(name, &format!("one of {}", words.join(", ")), find)?;
    Ok(found.map(|choice| choice.1).unwrap_or_default())
}
