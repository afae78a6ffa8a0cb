//! Loads the programs once, for every sandbox of an engine.

mod guard;
mod legacy;
mod maps;
mod programs;
mod reports;
mod sys;
mod tables;

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use agent_common::maps::SandboxId;
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use aya::{Ebpf, EbpfLoader};
use parking_lot::Mutex;

pub use guard::{Asker, Guard, PinQuota, Surroundings, c_text};
pub use legacy::{InheritedPin, Legacy};
pub use maps::Capacity;
pub use reports::Reports;
pub use sys::{detach, restrictions};

use super::Error;
use maps::Maps;
use programs::Programs;

/// Built from `agent-ebpf` by `cargo xtask build-ebpf`.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/egresswall.o");

/// Names an object built by `cargo xtask build-ebpf --debug`, to load and log in place of ours.
#[cfg(debug_assertions)]
const DEBUG_OBJECT: &str = "EGRESSWALL_DEBUG_EBPF";

pub struct Datapath {
    programs: Mutex<Programs>,
    maps: Arc<Maps>,
    /// Without that, the programs cannot tell whether a hello can still be changed.
    may_read_kernel: bool,
}

impl Datapath {
    /// With `pins`, the maps are kept there for the next engine, or taken over from the last.
    pub fn load(capacity: Capacity, pins: Option<&Path>) -> Result<(Self, Reports), Error> {
        let helper = BpfHelper::BPF_FUNC_probe_read_kernel;
        let may_read_kernel =
            is_helper_supported(ProgramType::SocketFilter, helper).unwrap_or(false);
        let mut loader = EbpfLoader::new();
        if !may_read_kernel {
            tracing::warn!(
                "this kernel keeps its memory from eBPF, so server names are checked in the relay"
            );
            loader.override_global("MAY_READ_KERNEL", &0_u32, true);
        }
        capacity.apply(&mut loader, pins);
        let mut ebpf = load_object(&mut loader)?;
        // Programs first: taking a map out of the object would hide it from them.
        programs::load(&mut ebpf)?;
        let maps = Arc::new(Maps::take(&mut ebpf)?);
        let reports = Reports::take(&mut ebpf, maps.clone())?;
        Ok((Self { programs: Programs::new(ebpf).into(), maps, may_read_kernel }, reports))
    }

    /// Starts a sandbox's share of the maps. It refuses everything until it is configured.
    pub fn guard(
        &self,
        sandbox: SandboxId,
        cgroup_id: u64,
        quota: PinQuota,
    ) -> Result<Guard, Error> {
        let guard = Guard::new(self.maps.clone(), sandbox, cgroup_id, quota)?;
        if !self.may_read_kernel {
            self.maps.relayed.lock().insert(&sandbox, &1, 0).map_err(maps::io_error)?;
        }
        Ok(guard)
    }

    /// What the last engine left in the maps. Call it before any sandbox is started.
    pub fn legacy(&self) -> Legacy {
        Legacy::survey(self.maps.clone())
    }

    /// Leaves the pins to the next engine. From here on, none is written or removed.
    pub fn let_go(&self) {
        self.maps.are_ours.store(false, Ordering::Relaxed);
    }

    /// Has the programs on a cgroup refuse everything.
    pub fn close(&self, cgroup_id: u64) -> Result<(), Error> {
        let closed = agent_common::maps::Config::default();
        Ok(self.maps.configs.lock().insert(&cgroup_id, &closed, 0).map_err(maps::io_error)?)
    }

    /// Lets a cgroup be configured. It is not guarded before `attach`.
    pub fn prepare(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().prepare(cgroup, pins)
    }

    /// Attaches the programs to a cgroup, and pins each link in `pins`, so that it outlives us.
    /// Where a link is there already, our program replaces its one with no gap.
    pub fn attach(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().attach(cgroup, pins)
    }

    /// Also refuses the socket options that have the kernel send packets of its own.
    pub fn attach_groups(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().attach_one(programs::GROUPS, cgroup, pins)
    }

    /// The same for 32-bit calls. This takes the BPF security module.
    pub fn attach_groups_32(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().attach_hooks(programs::GROUPS_32, cgroup, pins)
    }

    /// Shows whether the kernel takes that program, before there is a cgroup for it.
    pub fn load_groups_32(&self) -> Result<(), Error> {
        self.programs.lock().need_hooks(programs::GROUPS_32)
    }

    /// Also keeps the cgroup's UDP sockets from sharing a port.
    pub fn attach_ports(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().attach_one(programs::PORTS, cgroup, pins)
    }

    /// Also keeps the cgroup's Unix sockets to each other. This takes the BPF security module.
    pub fn attach_unix(&self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.programs.lock().attach_hooks(programs::UNIX, cgroup, pins)
    }

    /// Makes one of the engine's listeners a door of the sandbox, which nobody else can reach.
    pub fn make_door(&self, guard: &Guard, socket: impl AsFd) -> Result<(), Error> {
        self.programs.lock().filter_door(socket.as_fd())?;
        Ok(guard.claim_door(socket.as_fd())?)
    }
}

fn load_object(loader: &mut EbpfLoader<'_>) -> Result<Ebpf, Error> {
    #[cfg(debug_assertions)]
    if let Some(path) = std::env::var_os(DEBUG_OBJECT) {
        let mut ebpf = loader.load_file(path).map_err(Error::load("debug object"))?;
        let mut logger = aya_log::EbpfLogger::init(&mut ebpf).map_err(Error::load("log"))?;
        std::thread::spawn(move || {
            loop {
                logger.flush();
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
        return Ok(ebpf);
    }
    loader.load(OBJECT).map_err(Error::load("maps"))
}
