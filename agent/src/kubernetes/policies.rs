//! Which policies select a pod, and the last good version of each. No I/O.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::object::Object;
use super::pod::{Pod, PodExt};
use crate::policy::{Mode, Policy, Sources};

pub type EgressPolicy = Object<Value, Value>;

/// One valid generation of a policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub generation: i64,
    pub spec: Value,
    selector: LabelSelector,
    is_audit: bool,
    /// As a policy file.
    text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    uid: String,
    generation: i64,
    pub good: Option<Version>,
    /// What is wrong with the latest generation, and whom that would select.
    pub bad: Option<(String, LabelSelector)>,
    /// One that was read from a file may have been judged by another release.
    #[serde(skip)]
    is_judged_here: bool,
}

/// By namespace, and in the order of their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Policies(BTreeMap<String, Vec<Entry>>);

#[derive(Default)]
pub struct Selection<'a> {
    pub chosen: Vec<(&'a Entry, &'a Version)>,
    /// Only the invalid generation of this policy selects the pod, so its rules are unknown.
    pub invalid: Option<&'a Entry>,
}

impl Selection<'_> {
    pub fn is_none(&self) -> bool {
        self.chosen.is_empty() && self.invalid.is_none()
    }

    pub fn is_audit(&self) -> bool {
        self.chosen.iter().all(|(_, version)| version.is_audit)
    }
}

impl Policies {
    /// The policies that these objects make, given the good versions that are known so far.
    pub fn succeeded_by<'a>(&self, objects: impl IntoIterator<Item = &'a EgressPolicy>) -> Self {
        let mut next = Self::default();
        for object in objects {
            let namespace = object.namespace().unwrap_or_default();
            let entry = Entry::read(object, self.find(object));
            next.0.entry(namespace).or_default().push(entry);
        }
        next.0.values_mut().for_each(|entries| entries.sort_by(|a, b| a.name.cmp(&b.name)));
        next
    }

    pub fn find(&self, object: &EgressPolicy) -> Option<&Entry> {
        let entries = self.of(object.metadata.namespace.as_deref()?);
        entries.iter().find(|entry| Some(&entry.uid) == object.metadata.uid.as_ref())
    }

    pub fn of(&self, namespace: &str) -> &[Entry] {
        self.0.get(namespace).map_or(&[], Vec::as_slice)
    }

    /// Whether this generation of the object, or a later one, has been taken in.
    pub fn has_seen(&self, object: &EgressPolicy) -> bool {
        self.find(object).is_some_and(|entry| Some(entry.generation) >= object.metadata.generation)
    }

    pub fn select(&self, pod: &Pod) -> Selection<'_> {
        let mut selection = Selection::default();
        for entry in self.of(pod.home()) {
            match (&entry.good, &entry.bad) {
                (Some(good), _) if selects(&good.selector, pod) => {
                    selection.chosen.push((entry, good));
                }
                (_, Some((_, selector))) if selects(selector, pod) => {
                    selection.invalid = Some(entry);
                }
                _ => {}
            }
        }
        selection
    }
}

impl Entry {
    fn read(object: &EgressPolicy, known: Option<&Self>) -> Self {
        let generation = object.metadata.generation.unwrap_or_default();
        // The controller keeps a copy of the last good version, for a node that never saw it.
        let kept = object.status.as_ref().and_then(|status| status.get("lastValid"));
        if let Some(known) = known.filter(|known| known.generation == generation)
            && known.is_judged_here
            && (known.good.is_some() || kept.is_none())
        {
            return known.clone();
        }
        let (name, uid) = (object.name_any(), object.uid().unwrap_or_default());
        let (good, bad) = match Version::read(&name, generation, &object.spec) {
            Ok(version) => (Some(version), None),
            Err(error) => {
                let kept = kept.and_then(|kept| {
                    Version::read(&name, kept["generation"].as_i64()?, &kept["spec"]).ok()
                });
                let own = known.and_then(|known| known.good.as_ref());
                let own = own.and_then(|own| Version::read(&name, own.generation, &own.spec).ok());
                let good = own.into_iter().chain(kept).max_by_key(|version| version.generation);
                // With nothing else to go by, a selector that makes no sense may mean any pod.
                let earlier = good.as_ref().map(|good| good.selector.clone());
                let meant = selector(&object.spec).ok().or(earlier).unwrap_or_default();
                (good, Some((format!("{error:#}"), meant)))
            }
        };
        Self { name, uid, generation, good, bad, is_judged_here: true }
    }

    /// Whether its good version selects a pod of its namespace.
    pub fn selects(&self, pod: &Pod) -> bool {
        self.good.as_ref().is_some_and(|good| selects(&good.selector, pod))
    }

    /// How a pod's condition names a version. The id tells a policy from an earlier one of its name.
    pub fn stamp(&self, version: &Version) -> String {
        let id = self.uid.split('-').next().unwrap_or_default();
        format!("{} ({id}, generation {})", self.name, version.generation)
    }
}

impl Version {
    fn read(name: &str, generation: i64, spec: &Value) -> Result<Self> {
        let text = as_file(spec)?;
        let policy = Policy::compile(&sources_of(name, &text))?;
        ensure!(
            policy.mode != Mode::Ask,
            "a cluster has nobody to ask. Use the mode enforce or audit"
        );
        let is_audit = policy.mode == Mode::Audit;
        Ok(Self { generation, spec: spec.clone(), selector: selector(spec)?, is_audit, text })
    }
}

fn selector(spec: &Value) -> Result<LabelSelector> {
    let keys =
        spec["podSelector"].as_object().context("it has no podSelector. Use {} for all pods")?;
    if let Some(key) =
        keys.keys().find(|key| !matches!(key.as_str(), "matchLabels" | "matchExpressions"))
    {
        bail!("unknown key {key:?} in podSelector. Use matchLabels or matchExpressions");
    }
    let selector = LabelSelector::deserialize(&spec["podSelector"]).context("podSelector")?;
    Selector::try_from(selector.clone()).context("podSelector")?;
    Ok(selector)
}

fn selects(selector: &LabelSelector, pod: &Pod) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(pod.labels()))
}

/// The spec as a policy file, so that one parser reads both. Each rule has a line of its own.
fn as_file(spec: &Value) -> Result<String> {
    let mut keys = spec.as_object().context("it has no spec")?.clone();
    keys.remove("podSelector");
    if let Some(key) =
        keys.keys().find(|key| !matches!(key.as_str(), "presets" | "mode" | "network"))
    {
        bail!("unknown key {key:?} in spec. It takes podSelector, presets, mode and network");
    }
    keys.entry("mode").or_insert(json!("enforce"));
    let network = keys.remove("network").unwrap_or(json!({}));
    let network = network.as_object().context("network has to be a map, with allow and deny")?;
    for (key, remedy) in
        [("inbound", "Use a NetworkPolicy"), ("proxy", "Allow the hosts themselves")]
    {
        ensure!(!network.contains_key(key), "network.{key} does not apply to pods. {remedy}");
    }
    let mut text = String::new();
    for (heading, table) in [("", &keys), ("[network]\n", network)] {
        text += heading;
        for (key, value) in table {
            let inline = |value| {
                toml::Value::try_from(value).with_context(|| format!("{key} has an empty entry"))
            };
            let value = match value {
                // As YAML reads a list with nothing under it.
                Value::Null => continue,
                Value::Array(entries) => {
                    let lines = entries.iter().map(|entry| Ok(format!("  {},\n", inline(entry)?)));
                    format!("[\n{}]", lines.collect::<Result<String>>()?)
                }
                value => inline(value)?.to_string(),
            };
            text += &format!("{} = {value}\n", json!(key));
        }
    }
    Ok(text)
}

fn sources_of(name: &str, text: &str) -> Sources {
    let nowhere = Path::new("/nonexistent");
    Sources::from_text(&label(name), text, nowhere, nowhere)
}

const LABEL: &str = "EgressPolicy ";

fn label(name: &str) -> String {
    format!("{LABEL}{name}")
}

/// One policy's share of what a pod is held to.
pub struct Part {
    pub name: String,
    pub text: String,
    pub is_audit: bool,
}

/// The name and text of each policy that was merged into these.
pub fn merged(sources: &Sources) -> impl Iterator<Item = (&str, &str)> {
    sources.texts().filter_map(|(label, text)| Some((label.strip_prefix(LABEL)?, text)))
}

/// The policy of a pod that these select: allow rules add up, and a deny rule of any beats them.
/// `former` are those that have selected it, and linger.
pub fn merge(chosen: &[(&Entry, &Version)], former: &[Part], cluster_domain: &str) -> Sources {
    let chosen =
        chosen.iter().map(|(entry, version)| (&entry.name, &version.text, version.is_audit));
    let former = former.iter().map(|part| (&part.name, &part.text, part.is_audit));
    let mut parts: Vec<_> = chosen.chain(former).collect();
    // The first text's mode counts, and audit must not switch another policy off.
    parts.sort_by_key(|&(name, _, is_audit)| (is_audit, name));
    let mut texts = parts.iter().map(|(name, text, _)| (name.as_str(), text.as_str()));
    let (name, text) = texts.next().unwrap_or(("(none valid)", ""));
    let sources =
        texts.fold(sources_of(name, text), |all, (name, text)| all.and_text(&label(name), text));
    // Cluster DNS answers 1-2-3-4.x.pod.DOMAIN with 1.2.3.4, so a wildcard would open any address.
    let hint = "Such a name stands for any address. Use a Service's name, or an address rule.";
    let any_address =
        format!("network.deny = [{{ to = \"*.pod.{cluster_domain}\", hint = \"{hint}\" }}]");
    sources.and_text("built in", &any_address)
}
