//! Settings that are valid, but give away more or less than they seem to.

use std::fmt;
use std::path::Path;

use agent_common::Address;
use foldhash::HashSet;
use globset::GlobBuilder;

use super::address::{Prefix, Scope};
use super::level::Level;
use super::locator::Hosts;
use super::name::Name;
use super::proxy;
use super::rule::{Effect, Place, Rule};
use super::text::quoted;

/// Its strings hold no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub origin: String,
    pub message: String,
    /// The setting undoes the sandbox, so `run` prints this too, and not `check` alone.
    pub at_run: bool,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin, self.message)
    }
}

/// Names with customers' hosts below them, which the public suffix list does not itself hold.
const SHARED: [&str; 16] = [
    "aliyuncs.com",
    "amazonaws.com",
    "atlassian.net",
    "azure.com",
    "azure.net",
    "cloudflarestorage.com",
    "core.windows.net",
    "digitaloceanspaces.com",
    "google.com",
    "googleusercontent.com",
    "sentry.io",
    "sharepoint.com",
    "slack.com",
    "storage.googleapis.com",
    "windows.net",
    "zendesk.com",
];

/// Sockets that start programs on request, at their usual paths, with every number written as 0.
/// One whose name ends in `.sock` is known by that name anywhere.
pub const HANDOVERS: [(&str, &str); 23] = [
    ("Docker", "/run/docker.sock"),
    ("Docker", "/run/user/0/docker.sock"),
    ("containerd", "/run/containerd/containerd.sock"),
    ("Podman", "/run/podman/podman.sock"),
    ("Podman", "/run/user/0/podman/podman.sock"),
    ("CRI-O", "/run/crio/crio.sock"),
    ("BuildKit", "/run/buildkit/buildkitd.sock"),
    ("libvirt", "/run/libvirt/libvirt-sock"),
    ("libvirt", "/run/libvirt/virtqemud-sock"),
    ("Incus", "/var/lib/incus/unix.socket"),
    ("LXD", "/var/snap/lxd/common/lxd/unix.socket"),
    ("snapd", "/run/snapd.socket"),
    ("systemd", "/run/systemd/private"),
    ("systemd", "/run/systemd/io.systemd.Manager"),
    ("systemd", "/run/user/0/systemd/private"),
    ("systemd", "/run/user/0/systemd/io.systemd.Manager"),
    ("D-Bus", "/run/dbus/system_bus_socket"),
    ("D-Bus", "/run/user/0/bus"),
    ("tmux", "/tmp/tmux-0/*"),
    ("tmux", "/run/user/0/tmux-0/*"),
    ("screen", "/run/screen/*"),
    ("Emacs", "/run/user/0/emacs/*"),
    ("X11", "/tmp/.X0-unix/*"),
];

pub(super) fn find(
    network: &Level,
    sockets: &[(String, Place)],
    audit: Option<Place>,
) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn = |place, message, at_run| {
        warnings.push(Warning { origin: network.origin(place), message, at_run });
    };
    if let Some(place) = audit {
        let message = "the mode is \"audit\", so connections are reported and none is blocked.";
        warn(place, message.to_owned(), true);
    }
    for (pattern, place) in sockets {
        if let Some(service) = handover(pattern) {
            let message = format!(
                "the socket {} hands over the host: through {service}, the command can run \
                 programs outside the sandbox. Remove it unless you trust the command.",
                quoted(pattern)
            );
            warn(*place, message, true);
        }
    }
    let rules = &network.rules;
    let any_deny = rules.iter().any(|rule| rule.effect == Effect::Deny);
    let proxies = rules.iter().filter(|rule| rule.proxy).map(|rule| &rule.hosts);
    let proxies: HashSet<_> = proxies.collect();
    for rule in rules.iter().filter(|rule| !rule.proxy) {
        let text = || quoted(&rule.text);
        if rule.effect == Effect::Deny {
            if !proxies.is_empty() && matches!(rule.hosts, Hosts::Range(_)) {
                let message =
                    "does not hold for a name that the proxy resolves. Deny the names too.";
                warn(rule.place, format!("{} {message}", text()), true);
            }
            continue;
        }
        if let Some(wider) = network.wider(rule) {
            let message = format!(
                "{} narrows nothing, because {} at {} allows every request and allow rules add up.",
                text(),
                quoted(&wider.text),
                network.origin(wider.place)
            );
            warn(rule.place, message, wider.hosts == rule.hosts);
        }
        if proxy::is_likely(rule) && !proxies.contains(&rule.hosts) {
            let message = "looks like a proxy, which would lead to any host. If it is one, name it \
                           in network.proxy instead, so that the rules apply behind it.";
            warn(rule.place, format!("{} {message}", text()), true);
        }
        let shadow = any_deny.then(|| network.shadow(rule)).flatten();
        let shadow = shadow.map(|deny| {
            format!(
                "allows nothing, because {} at {} denies it and deny always wins.",
                quoted(&deny.text),
                deny.origin
            )
        });
        if let Some(risk) = shadow.or_else(|| risk(rule)) {
            warn(rule.place, format!("{} {risk}", text()), false);
        }
    }
    warnings
}

fn risk(rule: &Rule) -> Option<String> {
    let risk = match &rule.hosts {
        Hosts::Public => "allows every public name, so data can be sent to anyone.",
        Hosts::Below(name) if is_shared(name) => {
            return Some(format!(
                "is a wildcard over a shared suffix: anyone can get a host under {name} and \
                 receive data there. List the hosts that you need."
            ));
        }
        Hosts::Range(range) => range_risk(*range)?,
        Hosts::Exact(_) | Hosts::Below(_) => return None,
    };
    Some(risk.to_owned())
}

fn is_shared(name: &Name) -> bool {
    // Asking about a subdomain also catches the list's own wildcards.
    let child = format!("x.{name}");
    let listed = psl::suffix(child.as_bytes())
        .is_some_and(|suffix| suffix.is_known() && suffix.as_bytes().len() >= name.as_str().len());
    let is_aws_region = name.as_str().strip_suffix(".amazonaws.com").is_some_and(|region| {
        !region.contains('.') && region.ends_with(|last: char| last.is_ascii_digit())
    });
    (listed || is_aws_region || SHARED.contains(&name.as_str())) && !child.ends_with(".home.arpa")
}

fn range_risk(range: Prefix) -> Option<&'static str> {
    let metadata = Prefix::from(Address::v4(u32::from_ne_bytes([169, 254, 169, 254])));
    let scope = Scope::of(range.address());
    let (widest_public, widest_private) = if range.is_v4() { (96 + 16, 96 + 8) } else { (32, 7) };
    let widest = if scope == Scope::Public { widest_public } else { widest_private };
    if range.length < widest {
        Some("is a very wide range, open with no name check. Narrow it, or allow names.")
    } else if scope == Scope::Metadata || range.contains(metadata) {
        Some("opens link-local or cloud metadata addresses, which can hand out credentials.")
    } else {
        None
    }
}

/// The service that a socket pattern would let the command drive.
fn handover(pattern: &str) -> Option<&'static str> {
    let pattern = match pattern.strip_prefix("/var") {
        Some(rest) if rest.starts_with("/run") => rest,
        _ => pattern,
    };
    let mut general: Vec<_> =
        (pattern.chars()).map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    general.dedup_by(|a, b| (*a, *b) == ('0', '0'));
    let general = String::from_iter(general);
    let glob = GlobBuilder::new(&general).literal_separator(true).build();
    let glob = glob.ok()?.compile_matcher();

    let covers = |usual: &str| {
        let (directory, name) = usual.rsplit_once('/').unwrap_or_default();
        Path::new(usual).ancestors().any(|above| glob.is_match(above))
            || (name == "*" && Path::new(&general).starts_with(directory))
            || (name.ends_with(".sock") && Path::new(&general).ends_with(name))
    };
    let (service, _) = HANDOVERS.iter().find(|(_, usual)| covers(usual))?;
    Some(service)
}
