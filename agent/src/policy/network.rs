//! Every network verdict is decided here: by a policy's own rules, and by each ceiling above them.

use std::iter::once;
use std::sync::Arc;

use agent_common::{Access, Address, Protocol};
use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::address::Prefix;
use super::http::{HttpRefusal, HttpRequest};
use super::level::Level;
use super::name::Name;
use super::ports::{Ports, overlay};

/// Why something was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NameNotAllowed,
    DeniedByRule,
    AddressNotAllowed,
    PortNotAllowed,
    ProtocolNotAllowed,
    ServerNameNotAllowed,
    PrivateAddress,
    LoopbackNotAllowed,
    HttpNotAllowed,
    Overloaded,
    /// A request or a tool call that an approver refused, or that none answered.
    NotApproved,
    /// A tool call that the hook could not read.
    NotUnderstood,
}

/// The rule that decided. Its strings hold no control characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleRef {
    pub text: String,
    /// `file:line`, `preset npm:4` or `--allow`.
    pub origin: String,
    pub hint: Option<String>,
    pub quiet: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    /// The deny rule; for a private address, the allow rule that does not reach it.
    pub rule: Option<RuleRef>,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self { reason, rule: None }
    }
}

/// What the resolver knows about an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Provenance {
    pub hosts_file: bool,
    /// The address belongs to this host.
    pub own_address: bool,
}

/// A policy's network rules. The default denies everything.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub(super) own: Arc<Level>,
    /// Policies that have to allow a thing as well.
    ceilings: Vec<Arc<Level>>,
    inbound: Vec<(Address, u8)>,
}

impl Network {
    pub(super) fn new(own: Level, inbound: &[Prefix]) -> Self {
        let inbound = inbound.iter().map(|range| (range.address(), range.length)).collect();
        Self { own: own.into(), ceilings: Vec::new(), inbound }
    }

    /// Keeps only what `ceiling` allows too.
    pub(super) fn within(mut self, ceiling: &Self) -> Self {
        self.ceilings.extend(ceiling.levels().cloned());
        let (ours, theirs) = (&self.inbound, &ceiling.inbound);
        self.inbound = [covered(ours, theirs), covered(theirs, ours)].concat();
        self.inbound.sort_unstable_by_key(|range| prefix(*range));
        self.inbound.dedup();
        self
    }

    /// Whether the name may be resolved at all: some port of it is open.
    pub fn lookup(&self, name: &Name) -> Result<(), Refusal> {
        self.own.lookup(name)?;
        if self.ceilings.is_empty() {
            return Ok(());
        }
        self.all(
            |level| level.lookup(name).map(|()| level.open_ports(name)),
            |a, b| meet_ports(&a, &b),
        )
        .map(drop)
    }

    /// What an answer for `name` opens on `address`. Some port is open, and none has `DENY`.
    pub fn pin(
        &self,
        name: &Name,
        address: Address,
        provenance: Provenance,
    ) -> Result<Ports, Refusal> {
        self.all(|level| level.pin(name, address, provenance), |a, b| meet_ports(&a, &b))
    }

    /// What the name's rules open, whatever it resolves to.
    pub fn open_ports(&self, name: &Name) -> Ports {
        self.all(|level| Ok(level.open_ports(name)), |a, b| meet_ports(&a, &b)).unwrap_or_default()
    }

    /// What address rules open on one address.
    pub fn open_ports_at(&self, address: Address) -> Ports {
        self.all(|level| Ok(level.open_ports_at(address)), |a, b| meet_ports(&a, &b))
            .unwrap_or_default()
    }

    /// The verdict of the name rules alone.
    pub fn decide_name(
        &self,
        name: &Name,
        protocol: Protocol,
        port: u16,
    ) -> Result<(Access, RuleRef), Refusal> {
        self.all(|level| level.decide_name(name, protocol, port), meet_verdicts)
    }

    /// The verdict of the address rules alone.
    pub fn decide_address(
        &self,
        address: Address,
        protocol: Protocol,
        port: u16,
    ) -> Result<(Access, RuleRef), Refusal> {
        self.all(|level| level.decide_address(address, protocol, port), meet_verdicts)
    }

    /// The verdict of the name rules on one request, with the rule that allows it.
    pub fn decide_request(&self, request: &HttpRequest) -> Result<RuleRef, HttpRefusal> {
        // git shows the reason for a refusal only here, and the server need not hear of the push.
        if let Some(target) = request.announced_push() {
            self.decide_request(&HttpRequest { method: "POST", target: &target, ..*request })?;
        }
        let rule = self.own.decide_request(request)?;
        for ceiling in &self.ceilings {
            ceiling.decide_request(request).map_err(|refused| HttpRefusal {
                refusal: overruled(ceiling, refused.refusal.rule),
                message: refused.message,
                fix: None,
            })?;
        }
        Ok(rule)
    }

    /// Whether any name is decrypted, so that the sandbox needs a certificate authority.
    pub fn decrypts(&self) -> bool {
        self.levels().any(|level| level.decrypts())
    }

    pub fn has_http_rule(&self, name: &Name) -> bool {
        self.levels().any(|level| level.has_http_rule(name))
    }

    /// Entries for a longest-prefix map. Each includes the shorter prefixes that cover it, and
    /// holds `UNCHECKED`, `PROXY` or `DENY`. An entry with no ports still has to be stored.
    pub fn address_table(&self) -> Vec<(Address, u8, Ports)> {
        if self.ceilings.is_empty() {
            return self.own.address_table();
        }
        let entries = self.levels().flat_map(|level| level.address_table());
        let mut ranges: Vec<_> =
            entries.map(|(address, length, _)| prefix((address, length))).collect();
        ranges.sort_unstable();
        ranges.dedup();
        let ports = |range| {
            self.ceilings.iter().fold(self.own.range(range), |ports, ceiling| {
                overlay(&ports, &ceiling.range(range), |a, b| {
                    let (a, b) = (a.unwrap_or_default(), b.unwrap_or_default());
                    if (a | b).has(Access::DENY) {
                        Some(Access::DENY)
                    } else {
                        Some(meet(a, b)).filter(|met| met.is_open())
                    }
                })
            })
        };
        ranges
            .into_iter()
            .map(|range| (range.address(), range.length, Ports::from_spans(ports(range))))
            .collect()
    }

    /// Other hosts that may connect in, as prefixes of 128 bits.
    pub fn inbound(&self) -> &[(Address, u8)] {
        &self.inbound
    }

    pub fn rule_count(&self) -> usize {
        self.own.rules.len()
    }

    fn levels(&self) -> impl Iterator<Item = &Arc<Level>> {
        once(&self.own).chain(&self.ceilings)
    }

    /// Asks each level, and keeps what the answers have in `common`.
    fn all<T>(
        &self,
        ask: impl Fn(&Level) -> Result<T, Refusal>,
        common: impl Fn(T, T) -> Option<T>,
    ) -> Result<T, Refusal> {
        self.ceilings.iter().try_fold(ask(&self.own)?, |ours, ceiling| {
            let theirs = ask(ceiling).map_err(|refusal| {
                overruled(ceiling, refusal.rule.filter(|_| refusal.reason == Reason::DeniedByRule))
            })?;
            common(ours, theirs).ok_or_else(|| overruled(ceiling, None))
        })
    }
}

fn prefix((address, length): (Address, u8)) -> Prefix {
    Prefix::from(address).shortened(length)
}

/// The ranges that lie wholly in one of `around`.
fn covered(ranges: &[(Address, u8)], around: &[(Address, u8)]) -> Vec<(Address, u8)> {
    let around: HashSet<_> = around.iter().copied().map(prefix).collect();
    let is_covered = |range: Prefix| {
        let mut wider = (0..=range.length).map(|length| range.shortened(length));
        wider.any(|outer| around.contains(&outer) && outer.contains(range))
    };
    ranges.iter().copied().filter(|range| is_covered(prefix(*range))).collect()
}

/// A ceiling's refusal is final, like a deny rule's: no allow rule below it can help.
fn overruled(ceiling: &Level, rule: Option<RuleRef>) -> Refusal {
    let rule = rule.unwrap_or_else(|| RuleRef {
        text: "all that it does not allow".to_owned(),
        origin: ceiling.label().to_owned(),
        hint: Some(format!(
            "This sandbox runs within another policy ({}), which has to allow it too.",
            ceiling.label()
        )),
        quiet: false,
    });
    Refusal { reason: Reason::DeniedByRule, rule: Some(rule) }
}

/// What both allow on a port. The relay is forced if either forces it.
fn meet(a: Access, b: Access) -> Access {
    // Each flag, with the narrower ones whose traffic it lets through.
    let implied = |access: Access| match access {
        _ if access.has(Access::PROXY) => Access::PROXY,
        _ if access.has(Access::UNCHECKED) => {
            access | Access::TLS | Access::HTTP | Access::OTHER | Access::PROXY
        }
        _ if access.has(Access::OTHER) => access | Access::HTTP | Access::PROXY,
        _ => access,
    };
    let mut common = implied(a).0 & implied(b).0;
    if common & Access::UNCHECKED.0 != 0 {
        common &= (a | b).0;
    } else if !(a | b).has(Access::HTTP) {
        common &= !Access::HTTP.0;
    }
    // A site whose requests are checked must not be passed off as a proxy for other names.
    let is_site = |access: Access| access.has(Access::DECRYPT) && !access.has(Access::PROXY);
    if !(a | b).has(Access::PROXY) || is_site(a) || is_site(b) {
        common &= !Access::PROXY.0;
    }
    Access(common | (a | b).0 & (Access::RELAY | Access::DECRYPT).0)
}

/// Whether all that may be spoken on the ports of `inner` may be on those of `outer`.
pub(super) fn includes(outer: &Ports, inner: &Ports) -> bool {
    let missing = overlay(outer.spans(), inner.spans(), |outer, inner| {
        let inner = inner?;
        (inner.0 & !meet(outer.unwrap_or_default(), inner).0 != 0).then_some(())
    });
    missing.is_empty()
}

/// `None` if no port stays open.
fn meet_ports(a: &Ports, b: &Ports) -> Option<Ports> {
    let spans = overlay(a.spans(), b.spans(), |a, b| {
        Some(meet(a.unwrap_or_default(), b.unwrap_or_default())).filter(|met| *met != Access::NONE)
    });
    spans.iter().any(|span| span.value.is_open()).then(|| Ports::from_spans(spans))
}

fn meet_verdicts(
    (a, rule): (Access, RuleRef),
    (b, _): (Access, RuleRef),
) -> Option<(Access, RuleRef)> {
    Some((meet(a, b), rule)).filter(|(met, _)| met.is_open())
}
