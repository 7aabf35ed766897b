//! How much memory and address space this process may still use.

use std::fs::read_to_string;
use std::io;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The number after `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn kibibytes(path: &str, name: &str) -> io::Result<usize> {
    let value = field(&read_to_string(path)?, name);
    Ok(1024 * value.ok_or_else(|| io::Error::other(format!("{path} has no {name}")))?)
}

/// The address space for an arena: twice the memory, so that fragmentation never decides, but
/// only half of what `ulimit -v` leaves.
pub(super) fn arena_bytes(ranks: usize) -> io::Result<usize> {
    let limit = |resource| {
        getrlimit(resource)
            .current
            .map_or(usize::MAX, |bytes| bytes as usize)
    };
    let wanted = 2 * kibibytes("/proc/meminfo", "MemTotal:")? + ranks * (256 << 20);
    let mapped = kibibytes("/proc/self/status", "VmSize:")?;
    Ok(wanted
        .min(limit(Resource::As).saturating_sub(mapped) / 2)
        .min(limit(Resource::Fsize)))
}

/// The bytes that can be committed without meeting the out-of-memory killer.
pub fn available() -> usize {
    let system = kibibytes("/proc/meminfo", "MemAvailable:").unwrap_or(usize::MAX);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = groups
        .lines()
        .filter_map(cgroup_headroom)
        .fold(system, usize::min);
    // Page tables and the programs themselves need some too.
    free - free / 32
}

/// The tightest limit on the way from one line of `/proc/self/cgroup` up to the root.
fn cgroup_headroom(line: &str) -> Option<usize> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let (root, limit, usage, cache) = match controllers {
        "" => (
            "/sys/fs/cgroup",
            "memory.max",
            "memory.current",
            ["active_file", "inactive_file"],
        ),
        _ if controllers.split(',').any(|name| name == "memory") => (
            "/sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            ["total_active_file", "total_inactive_file"],
        ),
        _ => return None,
    };
    let headroom = |group: &Path| {
        let read = |file| read_to_string(Path::new(root).join(group).join(file)).ok();
        let number = |file| read(file)?.trim().parse::<usize>().ok();
        let (limit, usage, details) = (number(limit)?, number(usage)?, read("memory.stat")?);
        // The kernel drops cached files before it kills.
        let reclaimable: usize = cache.iter().filter_map(|name| field(&details, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    };
    Path::new(path.trim_start_matches('/'))
        .ancestors()
        .filter_map(headroom)
        .min()
}
