//! One sandbox: its policy, its share of the datapath, and the tasks that serve it.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use agent_common::Address;
use agent_common::maps::{Doors, SandboxId};
use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock};

use super::doors::Listeners;
use super::flows::Uses;
use super::names::{HostFiles, Names};
use super::tasks::Tasks;
use super::{Engine, Footprint, Network, Origin, Record, host, state_file, surroundings};
use crate::datapath::{DOCKER_RESOLVER, Guard, InheritedPin, Namespace, Surroundings};
use crate::events::{EventFile, Log};
use crate::policy::{Policy, Sources};

const MAX_NAME: usize = 128;

pub struct Sandbox {
    pub name: String,
    pub owner: u32,
    pub origin: Origin,
    /// The sandbox that it was started from, whose policy it cannot exceed.
    pub outer: Option<Arc<Sandbox>>,
    pub footprint: Arc<Footprint>,
    pub log: Arc<Log>,
    /// Whether its Unix sockets can reach only each other.
    pub unix_guarded: bool,
    pub(super) network: Arc<Network>,
    pub(super) guard: Arc<Guard>,
    pub(super) names: Arc<Names>,
    pub(super) uses: Mutex<Uses>,
    pub(super) doors: [Doors; 2],
    pub(super) current: RwLock<Current>,
    /// What it knows of its host may be out of date.
    pub(super) is_stale: AtomicBool,
    /// Flows of an earlier policy may be open, or its deadline still in force.
    pub(super) is_unsettled: AtomicBool,
    pub(super) serving: Tasks,
    /// Those of the relay, which outlast the others when the engine retires.
    pub(super) relaying: Tasks,
}

/// What can change while a sandbox runs.
#[derive(Clone)]
pub(super) struct Current {
    pub sources: Arc<Sources>,
    /// Of the sources, for the quota.
    pub size: usize,
    /// Within its ceilings.
    pub policy: Arc<Policy>,
    pub own_addresses: Arc<[Address]>,
}

/// All that a sandbox is made from.
pub(super) struct Parts {
    pub footprint: Arc<Footprint>,
    pub record: Record,
    pub outer: Option<Arc<Sandbox>>,
    pub network: Arc<Network>,
    /// What the last daemon had, if this takes over from one.
    pub inherited: Option<(Vec<InheritedPin>, Option<Listeners>)>,
}

/// A name goes into paths, logs and metrics, so it is kept plain.
pub fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte));
    ensure!(
        plain && name.len() <= MAX_NAME && name.starts_with(|c: char| c.is_ascii_alphanumeric()),
        "{name:?} cannot name a sandbox. Use up to {MAX_NAME} letters, digits and . _ - @, with a letter or digit first"
    );
    Ok(())
}

impl Sandbox {
    /// Guards the cgroup. `record.unix_guarded` says whether to try the same for Unix sockets.
    pub(super) fn new(engine: &Engine, parts: Parts) -> Result<Self> {
        let Parts { footprint, record, outer, network, inherited } = parts;
        let Record { name, owner, origin, sources, unix_guarded } = record;
        let policy = Arc::new(match inherited {
            None => engine.compile(&sources, &origin, outer.as_deref())?,
            Some(_) => engine.compile_or_close(&name, &sources, &origin, outer.as_deref()),
        });
        let mut file =
            EventFile::open(&footprint.events(), owner).context("cannot make the event file")?;
        file.longest = engine.settings.read().event_file.unwrap_or(file.longest);
        let archive = engine.archive(&name, owner, &origin);
        let log = Arc::new(Log::new(&name, [Arc::new(file.into())].into_iter().chain(archive)));
        let files = host_files(&origin, &network)?;
        let own_addresses: Arc<[Address]> = files.own_addresses.as_slice().into();

        let is_new = inherited.is_none();
        let (old_pins, listeners) = inherited.unwrap_or_default();
        let (guard, listeners, cgroup) = if let Origin::Namespace = origin {
            let resolver = DOCKER_RESOLVER.to_string();
            let has_docker_resolver =
                files.resolv_conf.split_whitespace().any(|word| word == resolver);
            let table = Namespace::open(footprint.id, has_docker_resolver)?;
            (Guard::Namespace(table.into()), Listeners::open(&|_| Ok(()))?, None)
        } else {
            let (datapath, cgroup) =
                (engine.datapath()?, File::open(cgroup_of(&origin, &footprint))?);
            let guard =
                datapath.guard(footprint.id, cgroup.metadata()?.ino(), engine.pin_quota(owner))?;
            let listeners = match listeners {
                Some(listeners) => listeners,
                None => {
                    let open =
                        || Listeners::open(&|socket| Ok(datapath.make_door(&guard, socket)?));
                    let listeners = network.enter(open)?;
                    engine.keep_doors(footprint.id, &listeners);
                    listeners
                }
            };
            guard.inherit_pins(old_pins.len());
            (Guard::Cgroup(guard.into()), listeners, Some((datapath, cgroup)))
        };
        let guard = Arc::new(guard);
        let doors = listeners.ports()?;
        let current = Current {
            size: sources.size(),
            sources: sources.into(),
            policy: policy.clone(),
            own_addresses,
        };
        let names = Names::new(policy, guard.clone(), log.clone(), files)
            .context("cannot start the resolver")?;
        names.adopt(old_pins).context("cannot take over the pins")?;
        if !is_new || cgroup.is_none() {
            super::authority::restore(&footprint, &names)?;
        }

        let unix_guarded = if let Some((datapath, cgroup)) = cgroup {
            let pins = footprint.pins();
            datapath.prepare(cgroup.as_fd(), &pins)?;
            current.configure(&guard, doors, &origin)?;
            // It may have come to this because its policy, or one around it, no longer compiles.
            let outers = std::iter::successors(outer.as_deref(), |outer| outer.outer.as_deref());
            let mut policies = outers.map(Self::policy).chain([current.policy.clone()]);
            if policies.any(|policy| policy.network.rule_count() == 0) {
                guard.forget_verdicts()?;
            }
            datapath.attach(cgroup.as_fd(), &pins)?;
            if let Origin::Attached(_) = origin {
                datapath.attach_groups(cgroup.as_fd(), &pins)?;
                engine.groups_32.attach(datapath, cgroup.as_fd(), &pins);
            } else {
                datapath.attach_ports(cgroup.as_fd(), &pins)?;
            }
            unix_guarded
                && host::has_bpf_lsm()
                && match datapath.attach_unix(cgroup.as_fd(), &pins) {
                    Ok(()) => true,
                    // The launcher then closes Unix sockets by seccomp, which only a new sandbox can do.
                    Err(_) if is_new && outer.as_ref().is_none_or(|outer| !outer.unix_guarded) => {
                        false
                    }
                    Err(error) => return Err(error.into()),
                }
        } else {
            current.configure(&guard, doors, &origin)?;
            false
        };

        let (mut serving, mut relaying) = Default::default();
        let outer_names = outer.as_ref().map(|outer| &*outer.names);
        if engine.is_daemon() {
            names
                .keep_aliases(&footprint.directory, &mut serving)
                .context("cannot take over the pins")?;
        }
        names.serve(listeners.dns_udp, listeners.dns_tcp, &mut serving);
        names.relay(listeners.relay, outer_names, engine.is_retired.subscribe(), &mut relaying);
        let uses = if is_new { Uses::default() } else { Uses::restore(&footprint) };
        Ok(Self {
            name,
            owner,
            origin,
            outer,
            footprint,
            log,
            unix_guarded,
            network,
            guard,
            names,
            uses: uses.into(),
            doors,
            current: current.into(),
            is_stale: false.into(),
            is_unsettled: false.into(),
            serving: serving.into(),
            relaying: relaying.into(),
        })
    }

    pub fn id(&self) -> SandboxId {
        self.footprint.id
    }

    pub fn cgroup(&self) -> &Path {
        cgroup_of(&self.origin, &self.footprint)
    }

    /// The policy in force, within its ceilings.
    pub fn policy(&self) -> Arc<Policy> {
        self.current.read().policy.clone()
    }

    /// What its own policy was made from.
    pub fn sources(&self) -> Arc<Sources> {
        self.current.read().sources.clone()
    }

    /// Has lookups of unlisted names put to `asker` before they are refused.
    pub fn set_asker(&self, asker: super::names::Asker) {
        self.names.set_asker(asker);
    }

    /// Runs a task until the sandbox ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.serving.spawn(task);
    }

    /// Ends its tasks, the resolver and the relay among them.
    pub(super) async fn stop(&self) {
        tokio::join!(self.serving.stop(), self.relaying.stop());
    }

    /// Writes down a policy for the sandbox's hooks, and with `for_successor` for the next daemon.
    pub(super) fn write_down(&self, sources: &Sources, for_successor: bool) -> Result<()> {
        // The daemon's own state has all that a namespace is guarded again from.
        if for_successor && self.table().is_none() {
            let (name, origin, sources) = (self.name.clone(), self.origin.clone(), sources.clone());
            let record = Record {
                name,
                owner: self.owner,
                origin,
                sources,
                unix_guarded: self.unix_guarded,
            };
            state_file::save(&self.footprint.record(), &record)?;
        }
        state_file::replace(
            &self.footprint.directory.join("policy.json"),
            self.owner,
            &serde_json::to_vec(sources)?,
        )
    }
}

impl Current {
    pub fn configure(&self, guard: &Guard, doors: [Doors; 2], origin: &Origin) -> Result<()> {
        let is_service = matches!(origin, Origin::Attached(_));
        let around = Surroundings { own_addresses: &self.own_addresses, doors, is_service };
        guard.configure(&self.policy, &around).context("cannot write the policy to the kernel")
    }
}

fn cgroup_of<'a>(origin: &'a Origin, footprint: &'a Footprint) -> &'a Path {
    match origin {
        Origin::Run { .. } | Origin::Namespace => &footprint.cgroup,
        Origin::Attached(place) => &place.cgroup,
    }
}

pub(super) fn host_files(origin: &Origin, network: &Network) -> Result<HostFiles> {
    let [resolv_conf, hosts] = match origin {
        Origin::Attached(super::Place { files: Some(files), .. }) => files.clone(),
        _ => surroundings::name_files("/".as_ref())?,
    };
    let own_addresses = network.enter(surroundings::own_addresses)?;
    Ok(HostFiles { resolv_conf, hosts, own_addresses, namespace: network.handle.clone() })
}
