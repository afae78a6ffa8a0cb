//! The daemon's configuration file, and the policies that it names.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::default_name;
use super::vetting::{read_host_policy, read_policy};
use crate::control::{Attachment, Target, daemon_socket};
use crate::engine::{self, Quotas, Settings, check_name};
use crate::policy::{self, Policy, Sources, directory_in, printable_path};

const USUAL_PATH: &str = "/etc/egresswall/daemon.toml";
const USUAL_LOGS: &str = "/var/log/egresswall";
const LONGEST: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    socket: Option<PathBuf>,
    host_policy: Option<PathBuf>,
    log_directory: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    quotas: Quotas,
    attach: Vec<Declared>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Declared {
    name: Option<String>,
    policy: PathBuf,
    cgroup: Option<PathBuf>,
    unit: Option<String>,
    container: Option<String>,
}

/// The configuration with all its policies, read together. Each is valid, or allows nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loaded {
    pub config: Config,
    pub host_policy: Option<Sources>,
    pub declared: Vec<(Attachment, Sources)>,
    /// Why a policy allows nothing, by the name of its attachment.
    #[serde(default)]
    pub unread: BTreeMap<String, String>,
    /// The same for the host policy.
    #[serde(default)]
    unread_host_policy: Option<String>,
    /// Why `config` is an earlier one.
    #[serde(default)]
    unread_config: Option<String>,
}

impl Config {
    fn read(path: Option<&Path>) -> Result<Self> {
        let (path, is_optional) = (path.unwrap_or(USUAL_PATH.as_ref()), path.is_none());
        let mut bytes = Vec::new();
        match fs::File::open(path).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut bytes)) {
            Err(error) if is_optional && error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self::default());
            }
            read => read.with_context(|| format!("cannot read {}", printable_path(path)))?,
        };
        ensure!(
            bytes.len() as u64 <= LONGEST,
            "{} is over the limit of 1 MiB",
            printable_path(path)
        );
        let text = policy::decode(&bytes, &printable_path(path))?;
        let mut config: Self = toml::from_str(text).with_context(|| printable_path(path))?;
        let declared = config.attach.iter_mut().map(|declared| &mut declared.policy);
        let others = [&mut config.socket, &mut config.host_policy, &mut config.log_directory];
        for named in others.into_iter().flatten().chain(declared) {
            *named = path.with_file_name("").join(&*named);
        }
        config.attachments()?;
        Ok(config)
    }

    fn attachments(&self) -> Result<Vec<Attachment>> {
        let mut attachments: Vec<Attachment> = Vec::new();
        for entry in self.attach.iter().cloned() {
            let target = match (entry.cgroup, entry.unit, entry.container) {
                (Some(path), None, None) => Target::Cgroup(path),
                (None, Some(unit), None) => Target::Unit(unit),
                (None, None, Some(container)) => Target::Container(container),
                _ => bail!("each [[attach]] takes exactly one of cgroup, unit and container"),
            };
            let name = entry.name.unwrap_or_else(|| default_name(&target));
            check_name(&name)?;
            let is_new = attachments.iter().all(|other| other.name != name);
            ensure!(is_new, "two [[attach]] tables are named {name}. Give one another `name`");
            attachments.push(Attachment { name, policy: entry.policy, target });
        }
        Ok(attachments)
    }

    /// Where the last good one outlasts a reboot. systemd names the directory.
    fn kept() -> Option<PathBuf> {
        Some(directory_in("STATE_DIRECTORY")?.join("configuration.json"))
    }

    pub fn keep(&self) {
        let is_other = |path: &PathBuf| engine::restore(path).ok().as_ref() != Some(self);
        if let Some(Err(error)) =
            Self::kept().filter(is_other).map(|path| engine::save(&path, self))
        {
            tracing::error!("cannot keep the configuration for the next boot: {error:#}");
        }
    }

    pub fn socket(&self) -> PathBuf {
        self.socket.clone().unwrap_or_else(daemon_socket)
    }

    fn log_directory(&self) -> PathBuf {
        self.log_directory.clone().unwrap_or(USUAL_LOGS.into())
    }

    /// Refuses a change that a running daemon cannot make.
    pub fn check_change(&self, new: &Self) -> Result<()> {
        let fixed = |config: &Self| (config.socket(), config.metrics, config.log_directory.clone());
        ensure!(
            fixed(self) == fixed(new),
            "socket, metrics and log_directory are fixed when the daemon starts. Restart it"
        );
        Ok(())
    }
}

impl Loaded {
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let loaded = Self::with_policies(Config::read(path)?)?;
        match loaded.unread_host_policy.iter().chain(loaded.unread.values()).next() {
            Some(error) => bail!("{error}"),
            None => Ok(loaded),
        }
    }

    /// For a daemon with nothing to fall back on. If it gave up, every target would run unguarded.
    pub fn read_or_close(path: Option<&Path>) -> Result<Self> {
        let error = match Config::read(path) {
            Ok(config) => return Self::with_policies(config),
            Err(error) => error,
        };
        let Some(kept) = Config::kept().filter(|kept| kept.exists()) else { return Err(error) };
        let loaded =
            Self::with_policies(engine::restore(&kept).with_context(|| format!("{error:#}"))?)?;
        Ok(loaded.in_place_of_unread(&error))
    }

    /// Marks it as an earlier one, which is in force because the present one could not be read.
    pub fn in_place_of_unread(self, error: &anyhow::Error) -> Self {
        Self { unread_config: Some(format!("{error:#}")), ..self }
    }

    fn with_policies(config: Config) -> Result<Self> {
        let (mut unread, mut unread_host_policy) = (BTreeMap::new(), None);
        let host_policy = config.host_policy.as_deref().map(|path| {
            read_host_policy(path)
                .inspect_err(|error| unread_host_policy = Some(format!("{error:#}")))
                .unwrap_or_default()
        });
        let mut declared = Vec::new();
        for attachment in config.attachments()? {
            let sources = read_policy(&attachment.policy)
                .inspect_err(|error| {
                    drop(unread.insert(attachment.name.clone(), format!("{error:#}")))
                })
                .unwrap_or_default();
            declared.push((attachment, sources));
        }
        Ok(Self { config, host_policy, declared, unread, unread_host_policy, unread_config: None })
    }

    /// Each key that does not do what it says, and why.
    pub fn faults(&self) -> impl Iterator<Item = (&'static str, String)> {
        let logs = self.config.log_directory();
        let nearest = logs.ancestors().find(|path| path.exists()).unwrap_or(&logs);
        let is_read_only = rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK)
            == Err(rustix::io::Errno::ROFS);
        let logs = is_read_only.then(|| {
            let logs = printable_path(&logs);
            format!(
                "{logs} is read-only to the daemon, so no events are kept. Choose another, or add \
                 ReadWritePaths={logs} with `systemctl edit egresswall`"
            )
        });
        let host = self.unread_host_policy.as_ref();
        let host =
            host.map(|error| format!("every `run` is allowed nothing until a reload: {error}"));
        let file = self.unread_config.as_ref();
        let file = file.map(|error| format!("the last good one is in force: {error}"));
        let faults =
            [("configuration", file), ("host_policy", host), ("log_directory", logs)].into_iter();
        faults.filter_map(|(key, fault)| Some((key, fault?)))
    }

    pub fn settings(&self) -> Result<Settings> {
        Ok(Settings {
            ceiling: self.host_policy.as_ref().map(Policy::compile).transpose()?.map(Into::into),
            quotas: self.config.quotas,
            archive: Some(self.config.log_directory()),
            event_file: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str, policy: &str) -> Result<Loaded, String> {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("agent.toml"), policy).unwrap();
        let path = directory.path().join("daemon.toml");
        fs::write(&path, text).unwrap();
        Loaded::read(Some(&path)).map_err(|error| format!("{error:#}"))
    }

    const UNIT: &str = "[[attach]]\nunit = \"agent.service\"\npolicy = \"agent.toml\"\n";

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let windows = format!("\u{feff}{}", UNIT.replace('\n', "\r\n"));
        for text in [UNIT, &windows] {
            let (attachment, _) = &load(text, "").unwrap().declared[0];
            assert_eq!(attachment.name, "agent.service");
            assert_eq!(attachment.target, Target::Unit("agent.service".into()));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, policy, cause) in [
            ("hostpolicy = \"x\"", "", "unknown field `hostpolicy`"),
            ("\n[quotas]\npins = -1", "", "line 3"),
            ("metrics = \"9464\"", "", "invalid socket address"),
            ("[[attach]]\npolicy = \"agent.toml\"", "", "exactly one of"),
            (&UNIT.repeat(2), "", "two [[attach]] tables"),
            (UNIT, "[network]\nalow = []", "alow"),
            (UNIT, "[filesystem]\ndeny_read = [\"/etc\"]", "only `run` can enforce"),
            (UNIT, "network.inbound = ['10.0.0.0/8']", "sets network.inbound"),
            ("host_policy = \"none.toml\"", "", "none.toml"),
        ] {
            let error = load(text, policy).err().unwrap();
            assert!(error.contains(cause), "{error}");
        }
    }
}
