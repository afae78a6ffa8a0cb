//! What a service's systemd settings would let it do to get round the filter.

use std::fs;
use std::path::Path;

use nix::unistd::{Group, User};

use super::bypass::{AS_ROOT, CAPABILITIES, Inspection, LASTING, Powers};
use super::unit::Unit;
use crate::engine::{Engine, IPVS_REMEDY, has_ipvs_services};

fn is_service(unit: &Unit) -> bool {
    unit.get("Id").ends_with(".service")
}

/// The finding, if neither systemd nor our program keeps it from joining groups by such calls.
pub fn open_32_bit_calls(unit: &Unit, engine: &Engine) -> Option<String> {
    let may_call = is_service(unit) && unit.get("SystemCallArchitectures") != "native";
    (may_call && !engine.stops_32_bit_joins()).then(|| {
        "this kernel cannot keep its 32-bit calls from sending on the link. Add \
         `SystemCallArchitectures=native`"
            .to_owned()
    })
}

impl Inspection<'_> {
    /// Looks at the settings of a service, which hold before it has a process.
    pub fn unit(&mut self, unit: &Unit, engine: &Engine) {
        if !is_service(unit) {
            return;
        }
        let words = |key| unit.words(key);
        if words("TriggeredBy").any(|trigger| trigger.ends_with(".socket")) {
            self.add("systemd hands it a socket, which no filter on its cgroup sees. Let it listen by itself");
        }
        if !matches!(unit.get("FileDescriptorStoreMax"), "" | "0") {
            self.add("systemd would hand it sockets from an earlier start, which no filter on its cgroup sees. Take `FileDescriptorStoreMax=` out");
        }
        if !unit.get("PAMName").is_empty() {
            self.add("PAM would move it to a session's cgroup. Take `PAMName=` out");
        }
        let has_own_network =
            unit.get("PrivateNetwork") == "yes" || !unit.get("NetworkNamespacePath").is_empty();
        if !has_own_network && has_ipvs_services("/proc/self".as_ref()) {
            self.add(IPVS_REMEDY);
        }
        self.findings.extend(open_32_bit_calls(unit, engine));
        if unit.starts_as_root() {
            self.add(
                "its `ExecStart=` runs as root, whatever `User=` says. Take the `+` or `!` off",
            );
        }
        let user = match (unit.get("User"), unit.get("User").parse::<u32>()) {
            ("", _) if unit.get("DynamicUser") != "yes" => User::from_uid(0.into()),
            (_, Ok(uid)) => User::from_uid(uid.into()),
            (name, _) => User::from_name(name),
        };
        let user = user.ok().flatten();
        // A user who does not exist yet is a dynamic one, who owns nothing.
        let uid = user.as_ref().map_or(u32::MAX, |user| user.uid.as_raw());
        let own_groups = user.and_then(|user| {
            nix::unistd::getgrouplist(&std::ffi::CString::new(user.name).ok()?, user.gid).ok()
        });
        let named = words("Group").chain(words("SupplementaryGroups"));
        let named = named.filter_map(|name| {
            name.parse().ok().or_else(|| Some(Group::from_name(name).ok()??.gid.as_raw()))
        });
        let set = |key| -> u64 {
            let has = |name: &str| {
                words(key).any(|word| word.strip_prefix("cap_") == Some(&name.to_lowercase()))
            };
            let known = CAPABILITIES.iter().chain(&AS_ROOT);
            known.filter(|(name, _)| has(name)).map(|(_, bit)| 1 << bit).sum()
        };
        let can_gain = uid == 0 || unit.get("NoNewPrivileges") != "yes";
        let real = |path: &Path| fs::canonicalize(path).unwrap_or(path.into());
        let mut masks: Vec<_> = (words("InaccessiblePaths").chain(words("TemporaryFileSystem")))
            .map(|mask| real(mask.as_ref()))
            .filter(|mask| LASTING.iter().any(|lasting| mask == Path::new(lasting)))
            .collect();
        masks
            .extend(matches!(unit.get("ProtectHome"), "yes" | "tmpfs").then(|| "/run/user".into()));
        let is_in = |path: &Path, key| words(key).any(|tree| path.starts_with(real(tree.as_ref())));
        let is_hidden = |path: &Path| {
            let path = real(path);
            masks.iter().any(|mask| path.starts_with(mask))
                && !is_in(&path, "BindPaths")
                && !is_in(&path, "BindReadOnlyPaths")
        };
        let is_protected = |path: &Path| {
            let level = unit.get("ProtectSystem");
            (level == "strict"
                || level == "full" && path.starts_with("/etc")
                || matches!(level, "yes" | "full") && path.starts_with("/usr")
                || is_in(path, "ReadOnlyPaths")
                || is_in(path, "InaccessiblePaths"))
                && !is_in(path, "ReadWritePaths")
                && !is_in(path, "BindPaths")
        };
        self.judge(&Powers {
            uid,
            groups: named
                .chain(own_groups.into_iter().flatten().map(|group| group.as_raw()))
                .collect(),
            capabilities: set("AmbientCapabilities")
                | if can_gain { set("CapabilityBoundingSet") } else { 0 },
            can_write_cgroups: unit.get("ProtectControlGroups") == "no",
            look: &|path| fs::metadata(path).ok().filter(|_| !is_hidden(path)),
            shares: &|path| !is_protected(path),
            mounted: Vec::new(),
            is_anyone: false,
        });
    }
}
