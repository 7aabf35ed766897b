//! What can be read off this host without starting a job.

use std::fs::{File, read_dir, read_to_string};
use std::path::{Path, PathBuf};

use farspan::Options;
use rustix::process::{Resource, getrlimit};

use super::Findings;
use super::Verdict::{Broken, Note};
use crate::units;

/// Returns the settings if they are valid.
pub(super) fn settings(findings: &mut Findings) -> Option<Options> {
    findings.section("Settings");
    let mut set: Vec<String> = std::env::vars_os()
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .filter(|pair| pair.starts_with("FARSPAN_") && !pair.starts_with("FARSPAN_LAUNCHED="))
        .collect();
    set.sort();
    let options = Options::from_env()
        .and_then(|options| farspan::raw::check_options(&options).map(|()| options));
    match &options {
        Err(error) => findings.add(Broken, error),
        Ok(_) if set.is_empty() => findings.fine("no FARSPAN_ variable is set"),
        Ok(_) => findings.fine(set.join(" ")),
    }
    options.ok()
}

pub(super) fn limits(findings: &mut Findings) {
    findings.section("Limits");
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = units::bytes(farspan::raw::available_memory() as f64);
    findings.fine(format!(
        "{}, and {memory} of memory free for windows",
        units::counted(cores, "core")
    ));
    for (resource, name, flag) in [
        (Resource::As, "address space", 'v'),
        (Resource::Fsize, "file size", 'f'),
    ] {
        match getrlimit(resource).current {
            None => findings.fine(format!("{name} is unlimited")),
            Some(bytes) => findings.mend(
                Note,
                format!(
                    "{name} is limited to {}, which caps a node's windows",
                    units::bytes(bytes as f64)
                ),
                &format!("`ulimit -{flag} unlimited`"),
            ),
        }
    }
    // The library raises the soft limit as it needs.
    match getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) {
        files @ ..4096 => findings.mend(
            Note,
            format!("at most {files} open files, and a data server needs one for each rank that reaches it"),
            "raise `nofile` in /etc/security/limits.conf",
        ),
        files => findings.fine(format!("up to {files} open files")),
    }
}

pub(super) fn interfaces(findings: &mut Findings, options: Option<&Options>) {
    findings.section("Network interfaces");
    let chosen = options.map(farspan::raw::offered_addresses);
    for interface in if_addrs::get_if_addrs().unwrap_or_default() {
        let role = match &chosen {
            _ if !interface.is_oper_up() && !interface.is_loopback() => ": down",
            Some(Ok(offered)) if offered[0] == interface.ip() => {
                ": tried first between hosts; FARSPAN_INTERFACE picks another"
            }
            Some(Ok(offered)) if offered.contains(&interface.ip()) => ": offered too",
            _ => "",
        };
        findings.fine(format!("{} {}{role}", interface.name, interface.ip()));
    }
    match chosen {
        Some(Err(error @ farspan::Error::Setting { .. })) => findings.add(Broken, error),
        Some(Err(_)) => findings.mend(
            Note,
            "only loopback is up, so jobs cannot span hosts",
            "bring an interface up, and give it an address",
        ),
        _ => {}
    }
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = (read_dir(folder).into_iter().flatten().flatten())
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

/// Returns whether a port is active.
pub(super) fn rdma(findings: &mut Findings) -> bool {
    findings.section("RDMA");
    let devices = entries("/sys/class/infiniband");
    if devices.is_empty() {
        let remedy = "if the host has an adapter, load its driver and install rdma-core";
        findings.mend(
            Note,
            "no device, so other nodes are reached through their data servers",
            remedy,
        );
        return false;
    }
    let mut active = false;
    for device in &devices {
        for port in entries(device.join("ports")) {
            let read = |name| {
                read_to_string(port.join(name))
                    .unwrap_or_default()
                    .trim()
                    .to_owned()
            };
            let [device, number] =
                [device, &port].map(|path| path.file_name().unwrap_or_default().display());
            let state = read("state");
            let state = state.rsplit(' ').next().unwrap_or_default();
            let fact = format!(
                "{device} port {number}: {state}, {}, {}",
                read("link_layer"),
                read("rate")
            );
            active |= state == "ACTIVE";
            match state {
                "ACTIVE" => findings.fine(fact),
                "INIT" => findings.mend(Note, fact, "start a subnet manager, such as opensm"),
                _ => findings.mend(Note, fact, "check its cable, and bring its link up"),
            }
        }
    }
    let files = entries("/dev/infiniband");
    let verbs = files
        .iter()
        .filter(|path| path.to_string_lossy().contains("uverbs"));
    if !verbs
        .into_iter()
        .any(|path| File::options().write(true).open(path).is_ok())
    {
        let remedy = "`modprobe ib_uverbs`; in a container, pass /dev/infiniband in";
        findings.mend(
            Note,
            "this user can open no /dev/infiniband/uverbs*",
            remedy,
        );
    }
    match getrlimit(Resource::Memlock).maximum {
        None => findings.fine("locked memory is unlimited"),
        Some(bytes) => findings.mend(
            Note,
            format!("locked memory is limited to {}, and windows beyond that get no RDMA", units::bytes(bytes as f64)),
            "set `memlock` to unlimited in /etc/security/limits.conf, or LimitMEMLOCK=infinity for slurmd",
        ),
    }
    if !cfg!(feature = "rdma") {
        let remedy = "build with `--features rdma`";
        findings.mend(Note, "this build has no RDMA route", remedy);
    }
    active
}

pub(super) fn fabric(findings: &mut Findings, options: Option<&Options>) {
    findings.section("libfabric");
    #[cfg(feature = "fabric")]
    match options.map(farspan::raw::fabric_provider) {
        Some(Ok(Some(provider))) => findings.fine(format!("jobs take the provider {provider}")),
        Some(Ok(None)) => {
            findings.fine("unused, as there is no Slingshot, EFA or Omni-Path provider")
        }
        Some(Err(error)) => findings.mend(
            Note,
            error,
            "put the site's libfabric on LD_LIBRARY_PATH, as its module does",
        ),
        None => findings.add(Note, "not examined, as a setting is wrong"),
    }
    #[cfg(not(feature = "fabric"))]
    let _ = options;
    #[cfg(not(feature = "fabric"))]
    findings.mend(
        Note,
        "this build has none, which Slingshot, EFA and Omni-Path need",
        "build with `--features fabric`",
    );
}
