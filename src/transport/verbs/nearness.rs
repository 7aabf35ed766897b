//! How near a device is to the cores that the calling thread may run on, from sysfs.

use std::cmp::Reverse;
use std::fs::read_to_string;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity};

pub(super) fn own_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    cores.collect()
}

/// Greater for a nearer device: more of the cores are local to it, or their NUMA distance is less.
/// `folder` is the device's.
pub(super) fn of(folder: &Path) -> impl Ord + use<> {
    measure(folder, Path::new("/sys/devices/system/node"), &own_cores())
}

fn measure(folder: &Path, numa: &Path, cores: &[usize]) -> (usize, Reverse<usize>) {
    let among = |list: &Path| read_list(list).filter(|it| cores.contains(it)).count();
    let distance = || {
        let home = read_list(&folder.join("device/numa_node")).next()?;
        let distances = read_list(&numa.join(format!("node{home}/distance")));
        let cores_of = |node| among(&numa.join(format!("node{node}/cpulist")));
        let nodes = read_list(&numa.join("online")).zip(distances);
        Some(nodes.map(|(node, far)| far * cores_of(node)).sum())
    };
    let local = among(&folder.join("device/local_cpulist"));
    (local, Reverse(distance().unwrap_or(usize::MAX)))
}

/// The numbers in a file such as `0-3,8` or `10 21`. A missing file has none, and nor has `-1`.
fn read_list(path: &Path) -> std::vec::IntoIter<usize> {
    let range = |word: &str| {
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let text = read_to_string(path).unwrap_or_default();
    Vec::from_iter(text.split([',', ' ', '\n']).filter_map(range).flatten()).into_iter()
}

#[test]
fn a_core_without_a_local_device_takes_that_of_the_nearest_numa_node() {
    let root = std::env::temp_dir().join(format!("farspan-nearness-{}", std::process::id()));
    let files = [
        ("online", "0-1,8"),
        ("node0/cpulist", "0-1,6"),
        ("node1/cpulist", "2-3"),
        ("node8/cpulist", "4-5"),
        ("node0/distance", "10 32 32"),
        ("node8/distance", "32 12 10"),
        ("a/device/numa_node", "0"),
        ("a/device/local_cpulist", "0-1,6"),
        ("b/device/numa_node", "8"),
        ("b/device/local_cpulist", "4-5"),
        ("c/device/numa_node", "-1"),
    ];
    for (name, text) in files {
        std::fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        std::fs::write(root.join(name), format!("{text}\n")).unwrap();
    }
    let nearest = |core| {
        let devices = ["a", "b", "c"].into_iter();
        devices.max_by_key(|name| measure(&root.join(name), &root, &[core]))
    };
    let chosen = [1, 6, 2, 5].map(nearest);
    std::fs::remove_dir_all(&root).unwrap();
    assert_eq!(chosen, ["a", "a", "b", "b"].map(Some));
}
