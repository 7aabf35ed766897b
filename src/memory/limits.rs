//! How much memory and address space this process may still use.

use std::io;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use crate::boot::prepare_descriptors;

fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    prepare_descriptors();
    std::fs::read_to_string(path)
}

/// The number after `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == name).then(|| words.next()?.parse().ok())?)
}

fn kibibytes(path: &str, name: &str) -> io::Result<usize> {
    let value = field(&read_to_string(path)?, name);
    Ok(1024 * value.ok_or_else(|| io::Error::other(format!("{path} has no {name}")))?)
}

fn limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.map(|bytes| bytes as usize)
}

/// `ulimit -v`, in bytes.
pub(super) fn address_space_limit() -> Option<usize> {
    limit(Resource::As)
}

/// The bytes that `ulimit -v` still lets this process map.
pub(super) fn address_space_left() -> Option<usize> {
    let limit = address_space_limit()?;
    Some(limit.saturating_sub(kibibytes("/proc/self/status", "VmSize:").ok()?))
}

/// The size of an arena's file: twice what can be used, so that fragmentation never decides.
pub(super) fn arena_bytes(ranks: usize) -> io::Result<usize> {
    let memory = kibibytes("/proc/meminfo", "MemTotal:")? + ranks * (128 << 20);
    let usable = memory.min(address_space_limit().unwrap_or(usize::MAX));
    Ok((2 * usable).min(limit(Resource::Fsize).unwrap_or(usize::MAX)))
}

/// The bytes that can be committed without meeting the out-of-memory killer.
pub fn available_memory() -> usize {
    let system = kibibytes("/proc/meminfo", "MemAvailable:").unwrap_or(usize::MAX);
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let free = groups
        .lines()
        .filter_map(cgroup_free_bytes)
        .fold(system, usize::min);
    // Page tables and the programs themselves need some too.
    free - free / 32
}

/// The tightest limit on the way from one line of `/proc/self/cgroup` up to the root.
fn cgroup_free_bytes(line: &str) -> Option<usize> {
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
    let free_bytes = |group: &Path| {
        let read = |file| read_to_string(Path::new(root).join(group).join(file)).ok();
        let number = |file| read(file)?.trim().parse::<usize>().ok();
        let (limit, usage, details) = (number(limit)?, number(usage)?, read("memory.stat")?);
        // The kernel drops cached files before it kills.
        let reclaimable: usize = cache.iter().filter_map(|name| field(&details, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    };
    Path::new(path.trim_start_matches('/'))
        .ancestors()
        .filter_map(free_bytes)
        .min()
}
