//! A control group for one run, on either cgroup version.

use crate::fs::{Mounted, mount_table};
use crate::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

const CPU_PERIOD_US: u64 = 100_000;
const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub cpus: Option<u32>,
    pub pids: Option<u32>,
}

/// Where this process may create control groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hierarchy {
    /// One directory that offers these controllers.
    V2 { base: PathBuf, controllers: Vec<&'static str> },
    /// A directory for each controller.
    V1(Vec<(&'static str, PathBuf)>),
}

impl Hierarchy {
    /// The version that holds the host's controllers: 2, 1, or none.
    pub fn host_version() -> Result<Option<u8>> {
        let mounts = mount_table()?;
        let unified = unified_root(&mounts).map(|_| 2);
        Ok(unified.or(mounts.iter().any(|mount| mount.kind == "cgroup").then_some(1)))
    }

    /// For root, the top of the hierarchy. For a user, the highest group delegated to them that
    /// this process is in.
    pub fn find() -> Result<Option<Self>> {
        let mounts = mount_table()?;
        let Some(root) = unified_root(&mounts) else {
            let offer = |controller: &'static str| {
                let has =
                    |mount: &&Mounted| mount.options.iter().any(|option| option == controller);
                let mount = mounts.iter().filter(|mount| mount.kind == "cgroup").find(has)?;
                is_writable(&mount.path).then(|| (controller, mount.path.clone()))
            };
            let offered: Vec<_> = CONTROLLERS.into_iter().filter_map(offer).collect();
            return Ok((!offered.is_empty()).then_some(Self::V1(offered)));
        };
        let own = fs::read_to_string("/proc/self/cgroup").to("read this process's cgroup")?;
        let own = root.join(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
        let delegated = |dir: &&Path| dir.starts_with(root) && is_writable(dir);
        let base = own.ancestors().filter(delegated).last();
        let offer = |base: &Path| Self::V2 { base: base.to_owned(), controllers: offered(base) };
        Ok(base.map(offer))
    }

    /// The part of `wanted` that this hierarchy has controllers for.
    pub fn enforceable(&self, wanted: Limits) -> Limits {
        let has = |name| match self {
            Self::V2 { controllers, .. } => controllers.contains(&name),
            Self::V1(roots) => roots.iter().any(|(controller, _)| *controller == name),
        };
        Limits {
            memory_bytes: wanted.memory_bytes.filter(|_| has("memory")),
            cpus: wanted.cpus.filter(|_| has("cpu")),
            pids: wanted.pids.filter(|_| has("pids")),
        }
    }
}

fn unified_root(mounts: &[Mounted]) -> Option<&Path> {
    let mut unified = mounts.iter().filter(|mount| mount.kind == "cgroup2");
    unified.find(|mount| !offered(&mount.path).is_empty()).map(|mount| mount.path.as_path())
}

fn offered(dir: &Path) -> Vec<&'static str> {
    let listed = fs::read_to_string(dir.join("cgroup.controllers")).unwrap_or_default();
    CONTROLLERS.into_iter().filter(|name| listed.split_whitespace().any(|c| c == *name)).collect()
}

fn is_writable(dir: &Path) -> bool {
    let procs = dir.join("cgroup.procs");
    rustix::fs::accessat(CWD, procs, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
}

/// A leaf group, `<group>/<name>` in a hierarchy, as plain data until it is created.
#[derive(Clone, Debug)]
pub struct Cgroup {
    leaves: Vec<PathBuf>,
    /// Files to write, in order, and whether the kernel may lack them.
    settings: Vec<(PathBuf, String, bool)>,
}

impl Cgroup {
    pub fn plan(hierarchy: &Hierarchy, group: &str, name: &str, limits: Limits) -> Self {
        let limits = hierarchy.enforceable(limits);
        let quota = limits.cpus.map(|cpus| u64::from(cpus) * CPU_PERIOD_US);
        let mut cgroup = Self { leaves: Vec::new(), settings: Vec::new() };
        let values = [limits.memory_bytes, quota, limits.pids.map(u64::from)];
        for (controller, value) in CONTROLLERS.into_iter().zip(values) {
            let Some(value) = value else { continue };
            let (base, unified) = match hierarchy {
                Hierarchy::V2 { base, .. } => (base, true),
                Hierarchy::V1(roots) => match roots.iter().find(|root| root.0 == controller) {
                    Some(root) => (&root.1, false),
                    None => continue,
                },
            };
            let leaf = base.join(group).join(name);
            if unified {
                for parent in [base.clone(), base.join(group)] {
                    let file = parent.join("cgroup.subtree_control");
                    cgroup.settings.push((file, format!("+{controller}"), false));
                }
            }
            let (file, swap) = match (controller, unified) {
                ("memory", true) => ("memory.max", Some(("memory.swap.max", 0))),
                ("memory", false) => {
                    ("memory.limit_in_bytes", Some(("memory.memsw.limit_in_bytes", value)))
                }
                ("cpu", true) => ("cpu.max", None),
                ("cpu", false) => ("cpu.cfs_quota_us", None),
                _ => ("pids.max", None),
            };
            cgroup.settings.push((leaf.join(file), value.to_string(), false));
            cgroup
                .settings
                .extend(swap.map(|(file, max)| (leaf.join(file), max.to_string(), true)));
            if !cgroup.leaves.contains(&leaf) {
                cgroup.leaves.push(leaf);
            }
        }
        cgroup
    }

    pub fn leaves(&self) -> &[PathBuf] {
        &self.leaves
    }

    pub fn create(&self) -> Result<()> {
        for leaf in &self.leaves {
            fs::create_dir_all(leaf).to(format_args!("create the cgroup {}", leaf.display()))?;
        }
        for (file, value, optional) in &self.settings {
            if !optional || file.exists() {
                fs::write(file, value).to(format_args!("write {value} to {}", file.display()))?;
            }
        }
        Ok(())
    }

    /// Moves this process in.
    pub(crate) fn join(&self) -> Result<()> {
        self.leaves.iter().try_for_each(|leaf| {
            fs::write(leaf.join("cgroup.procs"), "0").to(format_args!("join {}", leaf.display()))
        })
    }

    /// Whether the memory limit has killed a process.
    pub fn ran_out_of_memory(&self) -> bool {
        let files = |leaf: &PathBuf| ["memory.events", "memory.oom_control"].map(|f| leaf.join(f));
        self.leaves.iter().flat_map(files).any(|file| memory_kills(file) > 0)
    }

    pub fn remove(&self) -> Result<()> {
        self.leaves.iter().try_for_each(|leaf| remove_leaf(leaf))
    }
}

/// How many processes were killed for want of memory, by a group's counters or by `/proc/vmstat`.
pub fn memory_kills(counters: impl AsRef<Path>) -> u64 {
    let text = fs::read_to_string(counters).unwrap_or_default();
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}

/// A group stays busy for a moment after its last process is reaped, and no event marks the end.
fn remove_leaf(leaf: &Path) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        match fs::remove_dir(leaf) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(2));
            }
            removed => return removed.to(format_args!("remove the cgroup {}", leaf.display())),
        }
    }
}
