//! Which programs there are, and how each is loaded and attached.

use std::os::fd::BorrowedFd;
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use aya::programs::links::FdLink;
use aya::programs::{
    CgroupAttachMode, CgroupSkbAttachType, LsmCgroup, Program, ProgramError, SocketFilter,
};
use aya::{Btf, Ebpf};

use crate::datapath::Error;

/// Refuses nothing, and makes the kernel give the cgroup its place in the map of configurations.
const FIRST: &str = "ingress";
/// `egress` comes last, since it would end a new connection that `connect` had not seen.
const NETWORK: [&str; 10] = [
    "create",
    "connect4",
    "connect6",
    "sendmsg4",
    "sendmsg6",
    "recvmsg4",
    "recvmsg6",
    "getpeername4",
    "getpeername6",
    "egress",
];
pub const GROUPS: &str = "setsockopt";
pub const PORTS: &str = "own_ports";
const DOOR: &str = "door";
/// Programs, each with its security hook.
type Hooks = &'static [(&'static str, &'static str)];
pub const GROUPS_32: Hooks = &[("any_setsockopt", "socket_setsockopt")];
pub const UNIX: Hooks = &[
    ("unix_create", "socket_post_create"),
    ("unix_connect", "unix_stream_connect"),
    ("unix_send", "unix_may_send"),
];

type Cause = Box<dyn std::error::Error + Send + Sync>;

pub fn load(ebpf: &mut Ebpf) -> Result<(), Error> {
    let wanted =
        |name: &str| NETWORK.contains(&name) || [FIRST, GROUPS, PORTS, DOOR].contains(&name);
    // The verifier takes as long over this one as over all the others.
    let (egress, others): (Vec<_>, Vec<_>) = ebpf
        .programs_mut()
        .filter(|(name, _)| wanted(name))
        .partition(|(name, _)| *name == "egress");
    thread::scope(|scope| {
        let egress = thread::Builder::new().spawn_scoped(scope, || load_each(egress))?;
        load_each(others).and(egress.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn load_each(programs: Vec<(&str, &mut Program)>) -> Result<(), Error> {
    programs.into_iter().try_for_each(|(name, program)| {
        match program {
            Program::CgroupSkb(program) => program.load(),
            Program::CgroupSock(program) => program.load(),
            Program::CgroupSockAddr(program) => program.load(),
            Program::CgroupSockopt(program) => program.load(),
            Program::SocketFilter(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        }
        .map_err(Error::load(&format!("program {name}")))
    })
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> &'a mut Program {
    ebpf.program_mut(name).expect("the built-in object has every program")
}

pub struct Programs {
    ebpf: Ebpf,
    are_hooks_forbidden: bool,
}

impl Programs {
    pub fn new(ebpf: Ebpf) -> Self {
        Self { ebpf, are_hooks_forbidden: false }
    }

    pub fn prepare(&mut self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        self.attach_one(FIRST, cgroup, pins)
    }

    pub fn attach(&mut self, cgroup: BorrowedFd<'_>, pins: &Path) -> Result<(), Error> {
        NETWORK.into_iter().try_for_each(|name| self.attach_one(name, cgroup, pins))
    }

    pub fn attach_hooks(
        &mut self,
        hooks: Hooks,
        cgroup: BorrowedFd<'_>,
        pins: &Path,
    ) -> Result<(), Error> {
        self.need_hooks(hooks)?;
        hooks.iter().try_for_each(|(name, _)| self.attach_one(name, cgroup, pins))
    }

    /// These are loaded at their first use, since that reads all of the kernel's types.
    pub fn need_hooks(&mut self, hooks: Hooks) -> Result<(), Error> {
        let mut missing = hooks.to_vec();
        missing.retain(|(name, _)| program(&mut self.ebpf, name).fd().is_err());
        let Some((name, _)) = missing.first() else { return Ok(()) };
        if self.are_hooks_forbidden {
            let refusal = std::io::Error::from_raw_os_error(libc::EPERM);
            return Err(Error::load(&format!("program {name}"))(refusal));
        }
        let loaded = self.load_hooks(&missing);
        // Those types take tens of megabytes, in small pieces.
        crate::sys::trim_heap();
        loaded
    }

    fn load_hooks(&mut self, hooks: &[(&str, &str)]) -> Result<(), Error> {
        let btf = Btf::from_sys_fs().map_err(Error::load("types of this kernel"))?;
        hooks.iter().try_for_each(|(name, hook)| {
            let loaded = <&mut LsmCgroup>::try_from(program(&mut self.ebpf, name))
                .and_then(|program| program.load(hook, &btf));
            self.are_hooks_forbidden = matches!(&loaded,
                Err(ProgramError::LoadError { io_error, .. }) if io_error.raw_os_error() == Some(libc::EPERM));
            loaded.map_err(Error::load(&format!("program {name}")))
        })
    }

    pub fn filter_door(&mut self, socket: BorrowedFd<'_>) -> Result<(), Error> {
        <&mut SocketFilter>::try_from(program(&mut self.ebpf, DOOR))
            .and_then(|filter| filter.attach(socket))
            .map_err(|cause| Error::Attach { program: DOOR, cause: cause.into() })
    }

    pub fn attach_one(
        &mut self,
        name: &'static str,
        cgroup: BorrowedFd<'_>,
        pins: &Path,
    ) -> Result<(), Error> {
        let (program, pin) = (program(&mut self.ebpf, name), pins.join(name));
        let attached = if pin.exists() {
            program.fd().map_err(Cause::from).and_then(|fd| Ok(super::sys::replace(&pin, fd)?))
        } else if [GROUPS, PORTS].contains(&name) {
            program
                .fd()
                .map_err(Cause::from)
                .and_then(|fd| Ok(super::sys::link_setsockopt(fd, cgroup, &pin)?))
        } else {
            link(program, name, cgroup).and_then(|link| Ok(link.pin(pin).map(drop)?))
        };
        attached.map_err(|cause| Error::Attach { program: name, cause })
    }
}

fn link(program: &mut Program, name: &str, cgroup: BorrowedFd<'_>) -> Result<FdLink, Cause> {
    // For a link this means no flags: it still runs beside other programs.
    const MODE: CgroupAttachMode = CgroupAttachMode::Single;
    macro_rules! link {
        ($program:ident $(, $argument:expr)*) => {{
            let id = $program.attach(cgroup $(, $argument)*)?;
            $program.take_link(id)?
        }};
    }
    Ok(match program {
        Program::CgroupSkb(program) if name == "egress" => {
            link!(program, CgroupSkbAttachType::Egress, MODE).try_into()?
        }
        Program::CgroupSkb(program) => {
            link!(program, CgroupSkbAttachType::Ingress, MODE).try_into()?
        }
        Program::CgroupSock(program) => link!(program, MODE).try_into()?,
        Program::CgroupSockAddr(program) => link!(program, MODE).try_into()?,
        Program::LsmCgroup(program) => link!(program).into(),
        _ => return Err(ProgramError::UnexpectedProgramType.into()),
    })
}
