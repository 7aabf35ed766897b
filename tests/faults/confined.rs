//! Jobs in a cgroup, in namespaces, and beside another user. Needs root.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use farspan::{Error, Result, Team};

use crate::check::{self, Check};
use crate::pressure::fill_until_refused;
use crate::sharing::{NOBODY, ring};
use crate::support::Job;

/// The cgroup's limit.
const MEMORY: usize = 256 << 20;

pub fn checks() -> Vec<Check> {
    vec![
        Check::new("small_dev_shm", 3, &["shm", "tcp"], beyond_dev_shm).judged_by(small_dev_shm),
        Check::new("cgroup::filled", 3, &["shm", "tcp"], || {
            check::run(|world| fill_until_refused(world, MEMORY, "cgroup limit"))
        })
        .judged_by(in_a_cgroup),
        Check::new("cgroup::rival_teams", 3, &["shm"], rival_teams).judged_by(in_a_cgroup),
        Check::new("namespaces::user", 3, &["shm", "mixed"], || {
            in_namespaces(r#"exec unshare --map-root-user "$0""#)
        }),
        Check::new("namespaces::all_but_network", 3, &["shm", "mixed"], || {
            in_namespaces(r#"exec unshare --user --pid --mount-proc --ipc --uts --kill-child "$0""#)
        }),
        Check::new("namespaces::same_pid", 2, &["shm"], broadcast_with_one_pid),
        Check::new(
            "namespaces::death",
            3,
            &["shm"],
            unseen_death_in_a_namespace,
        )
        .judged_by(|job| job.run().assert_failed(&["rank 1 has died"])),
        Check::new("another_user", 2, &["shm"], || check::run(another_user)),
    ]
}

fn small_dev_shm(mut job: Job) {
    let script = r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0""#;
    check::wrap(&mut job, &["unshare", "--mount", "sh", "-c", script]);
    job.run().assert_passed();
}

fn beyond_dev_shm() {
    const LEN: usize = 80 << 20;
    check::run(|world| {
        let mut window = world.allocate::<u8>(LEN)?;
        world.with_local(&mut window, |own| own.fill(1))?;
        let peer = (world.rank() + 1) % world.size();
        assert_eq!(world.get_value(window.at(peer, LEN - 1)?)?, 1);
        assert_eq!(std::fs::read_dir("/dev/shm")?.count(), 0);
        Ok(())
    });
}

/// A version 1 memory cgroup inside this process's own.
struct Cgroup(PathBuf);

impl Drop for Cgroup {
    fn drop(&mut self) {
        check::within(check::DEADLINE, || std::fs::remove_dir(&self.0).is_ok());
    }
}

fn in_a_cgroup(mut job: Job) {
    let groups = std::fs::read_to_string("/proc/self/cgroup").expect("the cgroups");
    let Some(own) = groups.lines().find_map(|line| line.split_once(":memory:")) else {
        // In version 2, a cgroup that has processes cannot have limited children.
        let limit = format!("--property=MemoryMax={MEMORY}");
        check::wrap(&mut job, &["systemd-run", "--scope", "--quiet", &limit]);
        return job.run().assert_passed();
    };
    // A container sees its own cgroup as the root.
    let root = "/sys/fs/cgroup/memory";
    let own = Some(PathBuf::from(format!("{root}{}", own.1))).filter(|path| path.exists());
    let path = (own.unwrap_or(root.into())).join(format!("farspan-{}", fastrand::u64(..)));
    std::fs::create_dir(&path).expect("a new cgroup, which needs root");
    let group = Cgroup(path);
    std::fs::write(group.0.join("memory.limit_in_bytes"), MEMORY.to_string()).expect("a limit");
    let script = r#"echo $$ >"$0/cgroup.procs" && exec "$1""#;
    check::wrap(&mut job, &["sh", "-c", script, group.0.to_str().unwrap()]);
    job.run().assert_passed();
}

/// Each rank alone finds room for its request, but not all can have it.
fn rival_teams() {
    check::run(|world| {
        let alone = world.split(Some(world.rank()), 0)?.expect("a team");
        for _ in 0..5 {
            world.barrier()?;
            let mut window = match alone.allocate::<u8>(MEMORY * 2 / 3) {
                Ok(window) => Some(window),
                Err(Error::OutOfMemory(_)) => None,
                Err(error) => return Err(error),
            };
            if let Some(window) = &mut window {
                alone.with_local(window, |own| own.fill(1))?;
            }
            let granted = world.collect(&[u8::from(window.is_some())])?;
            assert!(granted.iter().sum::<u8>() <= 1);
        }
        Ok(())
    });
}

/// Like rootless containers on the host's network. The ranks must still share their nodes.
fn in_namespaces(script: &str) {
    check::launch_through(script);
    check::run(ring);
}

/// Both ranks have pid 1 and the same addresses, so a copy by pid would succeed within each rank.
fn broadcast_with_one_pid() {
    check::launch_through(r#"exec setarch -R unshare --pid --kill-child "$0""#);
    check::run(|world| {
        let mut data = [world.rank() as u8; 100_000];
        world.broadcast(1, &mut data)?;
        assert!(std::process::id() == 1 && data == [1; 100_000]);
        Ok(())
    });
}

/// The script hides the death from the launcher, and the namespace hides the pid from the ranks.
fn unseen_death_in_a_namespace() {
    check::launch_through(r#"unshare --pid --mount-proc --kill-child "$0"; exec sleep 60"#);
    check::run(|world| {
        world.barrier()?;
        if world.rank() == 1 {
            std::process::exit(3);
        }
        world.barrier()
    });
}

/// Tries each way to this rank's memory, as its own user and as another.
fn another_user(world: &Team) -> Result<()> {
    let process = PathBuf::from(format!("/proc/{}", std::process::id()));
    let mut paths = vec![process.join("mem")];
    for directory in ["fd", "map_files"] {
        let entries = std::fs::read_dir(process.join(directory))?.flatten();
        paths.extend(entries.map(|entry| entry.path()).filter(|path| {
            let file = std::fs::read_link(path).unwrap_or_default();
            file.to_string_lossy().contains("memfd:farspan")
        }));
    }
    assert!(paths.len() >= 3, "{paths:?}");
    for path in paths {
        let mut open = Command::new("head");
        open.arg("--bytes=0").arg(&path).env("LC_ALL", "C");
        assert!(open.output()?.status.success(), "{path:?}");
        let complaint = open.uid(NOBODY).gid(NOBODY).output()?.stderr;
        let complaint = String::from_utf8_lossy(&complaint);
        assert!(
            complaint.contains("Permission denied"),
            "{path:?}: {complaint}"
        );
    }
    world.barrier()
}
