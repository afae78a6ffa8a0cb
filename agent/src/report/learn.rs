//! Drafts the policy that a run would have needed.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::draft::{Draft, List, of_presets};
use super::need::Need;
use crate::events::Event;
use crate::policy::{Destination, Host, Policy, Preset, Reason, Scope};

/// More would not fit in a policy.
const MOST_NEEDS: usize = 400_000;
const MOST_PROCESSES: usize = 3;
const MOST_NOTES: usize = 100;

#[derive(Default)]
pub struct Learner {
    needs: BTreeMap<String, Use>,
    /// Names that resolved to a private address.
    private: HashSet<Host>,
    left_out: BTreeSet<String>,
    lost: u64,
}

#[derive(Default)]
struct Use {
    /// Something was sent there, and the name was not merely looked up.
    connected: bool,
    /// The name, if it is private. Only then can the rule be for more than one destination.
    private: Option<Destination>,
    processes: BTreeSet<String>,
}

impl Learner {
    pub fn add(&mut self, mut event: Event) {
        // What an agent says that it wants is not what it was seen to use.
        if event.quiet || event.tool.is_some() {
            return;
        }
        // Allowed requests are not logged one by one, so the rules are for whole hosts.
        event.reason.take_if(|reason| *reason == Reason::HttpNotAllowed);
        let private = event.needs_private();
        // With no ports to go by, it is a lookup like any other.
        if event.reason == Some(Reason::PrivateAddress) && event.rule_that_allows().is_none() {
            event.reason = None;
        }
        let need = Need::of(&event);
        let is_full =
            |need: &Need| self.needs.len() >= MOST_NEEDS && !self.needs.contains_key(&need.to);
        if event.reason == Some(Reason::Overloaded) || need.as_ref().is_some_and(is_full) {
            self.lost = self.lost.saturating_add(event.count);
            return;
        }
        let is_metadata = event.ip.is_some_and(|ip| Scope::of(ip.into()) == Scope::Metadata);
        let Some(need) = need.filter(|_| !is_metadata) else {
            if self.left_out.len() < MOST_NOTES {
                self.left_out.insert(event.ping_advice().unwrap_or(event.message));
            }
            return;
        };
        let used = self.needs.entry(need.to).or_default();
        if private {
            used.private = event.host.and_then(|host| Destination::parse(&host).ok());
            self.private.extend(used.private.as_ref().map(|to| to.host.clone()));
        }
        used.connected |= event.protocol.as_deref() != Some("dns");
        if used.processes.len() < MOST_PROCESSES {
            used.processes.extend(event.process);
        }
    }

    pub fn finish(self) -> Draft {
        let parsed = self.needs.into_iter().filter_map(|(to, used)| {
            let destination = Destination::parse(&to).ok().or(used.private.clone())?;
            let private = self.private.contains(&destination.host);
            Some((Need { to, private }, destination, used))
        });
        let mut needs: Vec<_> = parsed.collect();
        // A name that was looked up for SSH needs no web ports.
        let connected = needs.iter().filter(|(_, _, used)| used.connected);
        let connected: HashSet<_> = connected.map(|(_, to, _)| to.host.to_string()).collect();
        needs.retain(|(_, to, used)| used.connected || !connected.contains(&to.host.to_string()));

        let mut draft = Draft::default();
        let public = needs.iter().filter(|(need, ..)| !need.private);
        choose_presets(&mut draft, public.map(|(_, to, _)| to).collect());
        let presets = draft.by_presets();
        for (need, to, used) in needs {
            match to.decide(&presets.network) {
                Ok(_) if !need.private => {}
                Err(refusal) if refusal.reason == Reason::DeniedByRule => {
                    draft.note(format!("{} is denied by a preset.", need.to));
                }
                _ => draft.entry(
                    List::Allow,
                    need.to_string(),
                    &Vec::from_iter(used.processes).join(", "),
                ),
            }
        }
        self.left_out.iter().for_each(|message| draft.note(message));
        if self.lost != 0 {
            let lost = super::counted(self.lost, "event");
            draft.note(format!("{lost} could only be counted, so rules may be missing."));
        }
        draft
    }
}

/// A preset opens more than the run used, so one stray host does not call for it. It takes the
/// preset's first host, which is its main one, or two of the others.
fn choose_presets(draft: &mut Draft, mut wanted: Vec<&Destination>) {
    wanted.retain(|to| matches!(to.host, Host::Name(_)));
    let covered = |policy: &Policy| -> Vec<_> {
        let main = policy.network.allowed().next();
        let decided = wanted.iter().filter_map(|to| Some((to, to.decide(&policy.network).ok()?.1)));
        let is_main = |text: &str| main.as_deref().is_some_and(|main| main.starts_with(text));
        decided.map(|(to, rule)| (to.host.to_string(), is_main(&rule.text))).collect()
    };
    // A run does not show that it only read.
    let presets = Preset::ALL.iter().map(|preset| (*preset, of_presets(&[preset.name])));
    let presets = presets.filter(|(_, policy)| !policy.network.decrypts());
    let presets = presets.map(|(preset, policy)| (preset, covered(&policy)));
    let mut presets: Vec<_> = presets.collect();
    let merit = |hosts: &[(String, bool)]| (hosts.iter().any(|(_, main)| *main), hosts.len());
    while let Some((preset, hosts)) = presets.iter().max_by_key(|(_, hosts)| merit(hosts)).cloned()
        && merit(&hosts) >= (false, 2)
    {
        let names: Vec<_> = hosts.iter().map(|(host, _)| host.as_str()).collect();
        draft.preset(preset, &names[..names.len().min(4)].join(", "));
        let taken: HashSet<_> = names.into_iter().collect();
        for (_, others) in &mut presets {
            others.retain(|(host, _)| !taken.contains(host.as_str()));
        }
    }
}
