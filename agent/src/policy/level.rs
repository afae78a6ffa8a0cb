//! The verdicts of one policy's own rules, with no ceiling above them.

use agent_common::{Access, Address, Protocol};

use super::address::{Prefix, Scope, carried};
use super::http::{Finding, HttpRefusal, HttpRequest, Sites};
use super::index::{Cell, Index, Layer, merge};
use super::locator::Hosts;
use super::name::Name;
use super::network::{Provenance, Reason, Refusal, RuleRef};
use super::ports::{Ports, Span, find, key, overlay};
use super::rule::{Place, Rule};

/// How many of a name's HTTP rules a refusal lists.
const SHOWN_RULES: usize = 4;
/// HTTP/3 cannot be decrypted here, so a name that has to be gets none.
const QUIC_PORT: u16 = 443;
/// How many deny rules are held against one allow rule as a policy loads. With no bound, loading
/// would cost the product of their numbers.
const MOST_COMPARED: usize = 32;

#[derive(Debug, Default)]
pub(super) struct Level {
    pub rules: Vec<Rule>,
    sources: Vec<String>,
    index: Index,
    sites: Sites,
    decrypt_all: bool,
}

impl Level {
    pub fn new(rules: Vec<Rule>, sources: Vec<String>, decrypt_all: bool) -> Self {
        Self { index: Index::new(&rules), sites: Sites::new(&rules), rules, sources, decrypt_all }
    }

    /// What messages call the policy.
    pub fn label(&self) -> &str {
        self.sources.first().map_or("", String::as_str)
    }

    pub fn decrypts(&self) -> bool {
        self.decrypt_all || !self.sites.is_empty()
    }

    pub fn has_http_rule(&self, name: &Name) -> bool {
        self.sites.touch(name)
    }

    pub fn lookup(&self, name: &Name) -> Result<(), Refusal> {
        let layers = self.index.name(name);
        let mut shadow = None;
        for span in layers.clone().flatten().filter(|span| span.value.allows()) {
            match denier(layers.clone(), span) {
                Some(rule) => shadow = shadow.or(Some(rule)),
                None => return Ok(()),
            }
        }
        // A deny rule for some other port does not explain why an unlisted name is refused.
        let web = || {
            let port = |port| denier(layers.clone(), &Span::new(Protocol::Tcp, port..=port, ()));
            port(443).or_else(|| port(80))
        };
        Err(match shadow.or_else(web) {
            Some(rule) => self.refusal(Reason::DeniedByRule, rule),
            None => Reason::NameNotAllowed.into(),
        })
    }

    pub fn pin(
        &self,
        name: &Name,
        address: Address,
        provenance: Provenance,
    ) -> Result<Ports, Refusal> {
        self.lookup(name)?;
        let mut granted = stack(self.index.name(name));
        granted.retain(|span| span.value.access.is_open());
        let mut by_address = stack(self.index.range(address.into()));
        if let Some(inner) = carried(address) {
            let mut denies = stack(self.index.range(inner.into()));
            denies.retain(|span| span.value.denies());
            by_address = merge(&by_address, &denies);
        }

        let scope = match Scope::of(address) {
            Scope::Public if provenance.own_address => Scope::Private,
            scope => scope,
        };
        let expected = provenance.hosts_file || name.is_local();
        let open = overlay(&granted, &by_address, |named, addressed| {
            let named = named.filter(|_| !addressed.is_some_and(Cell::denies))?;
            let access = match scope {
                Scope::Public => named.access,
                Scope::Private if expected => named.access,
                Scope::Private => named.private,
                Scope::Metadata if addressed.is_some() => named.access,
                Scope::Metadata | Scope::Group => Access::NONE,
            };
            access.is_open().then_some(access)
        });
        let open = Ports::from_spans(self.inspected(name, open));
        if !open.is_empty() {
            if !self.sites.touch(name) {
                return Ok(open);
            }
            // A port that a neighbour opens may well lead to this name's server too.
            let tcp = Ports::new(Protocol::Tcp, 0..=u16::MAX, Access::RELAY);
            return Ok(open.union(&tcp).union(&Ports::new(
                Protocol::Udp,
                QUIC_PORT..=QUIC_PORT,
                Access::RELAY,
            )));
        }

        let denied = |span| denier([by_address.as_slice()].into_iter(), span);
        Err(match granted.iter().find_map(denied) {
            Some(rule) => self.refusal(Reason::DeniedByRule, rule),
            None if scope == Scope::Public => Reason::ProtocolNotAllowed.into(),
            None => Refusal {
                reason: Reason::PrivateAddress,
                rule: granted.first().map(|span| self.cite(span.value.rule)),
            },
        })
    }

    pub fn open_ports(&self, name: &Name) -> Ports {
        Ports::from_spans(self.inspected(name, open_ports(self.index.name(name))))
    }

    pub fn open_ports_at(&self, address: Address) -> Ports {
        Ports::from_spans(open_ports(self.index.range(address.into())))
    }

    /// All that the address rules say about a whole range, denials included.
    pub fn range(&self, range: Prefix) -> Vec<Span<Access>> {
        stack(self.index.range(range)).iter().map(|span| span.with(span.value.access)).collect()
    }

    pub fn decide_name(
        &self,
        name: &Name,
        protocol: Protocol,
        port: u16,
    ) -> Result<(Access, RuleRef), Refusal> {
        let cell = self.decide(self.index.name(name), protocol, port, Reason::NameNotAllowed)?;
        match self.inspected(name, vec![Span::new(protocol, port..=port, cell.access)]).first() {
            Some(span) => Ok((span.value, self.cite(cell.rule))),
            None => Err(Reason::ProtocolNotAllowed.into()),
        }
    }

    /// Sends the open ports of a name through the relay, if it has to be decrypted.
    fn inspected(&self, name: &Name, mut open: Vec<Span<Access>>) -> Vec<Span<Access>> {
        if !self.decrypt_all && !self.sites.touch(name) {
            return open;
        }
        let tcp_ports = open.iter().copied().filter(|span| span.protocol() == Protocol::Tcp);
        let tcp =
            overlay(&tcp_ports.collect::<Vec<_>>(), &self.sites.ports(name), |access, ruled| {
                let access = match access? {
                    access if !access.has(Access::UNCHECKED) || access.has(Access::PROXY) => access,
                    // `tcp://` waives the check, but only on a port of which no HTTP rule speaks.
                    access if ruled.is_none() => return Some(access),
                    _ => Access::TLS | Access::HTTP | Access::OTHER,
                };
                Some(access | Access::RELAY | Access::DECRYPT)
            });
        open.retain(|span| span.protocol() != Protocol::Tcp);
        let quic = [Span::new(Protocol::Udp, QUIC_PORT..=QUIC_PORT, ())];
        let others = overlay(&open, &quic, |access, quic| access.filter(|_| quic.is_none()));
        overlay(&tcp, &others, Option::or)
    }

    pub fn decide_request(&self, request: &HttpRequest) -> Result<RuleRef, HttpRefusal> {
        let cell = self.decide(
            self.index.name(request.name),
            Protocol::Tcp,
            request.port,
            Reason::NameNotAllowed,
        )?;
        let spoken = request.spoken();
        if !cell.access.has(spoken) {
            return Err(Refusal::from(Reason::ProtocolNotAllowed).into());
        }
        // If no rule says `private`, the address came from the hosts file, and every rule counts.
        let private = request.private && cell.private.has(spoken);
        let whole = if private { cell.whole_private } else { cell.whole }.has(spoken);
        let (why, fix) =
            match self.sites.judge(&self.rules, &HttpRequest { private, ..*request }, whole) {
                Finding::Free => return Ok(self.cite(cell.rule)),
                Finding::Allowed(rule) => return Ok(self.cite(rule)),
                Finding::Denied(rule) => {
                    let message =
                        format!("{} is denied by a rule of this sandbox.", request.label());
                    return Err(HttpRefusal {
                        refusal: self.refusal(Reason::DeniedByRule, rule),
                        message: message.into(),
                        fix: None,
                    });
                }
                Finding::AmbiguousPath(why) => {
                    (format!("servers read its path in different ways, since {why}"), None)
                }
                Finding::Disguised(why) => (why.to_owned(), None),
                Finding::Uncovered => (
                    format!("this sandbox allows only {}", self.http_rules(request.name)),
                    request.fix(),
                ),
            };
        let message = format!("{} is not allowed: {why}.", request.label()).into();
        Err(HttpRefusal {
            refusal: Reason::HttpNotAllowed.into(),
            message,
            fix: fix.map(Into::into),
        })
    }

    fn http_rules(&self, name: &Name) -> String {
        let rules = self.sites.allows(name).take(SHOWN_RULES + 1);
        let mut shown: Vec<_> = rules.map(|rule| self.rules[rule as usize].text.as_ref()).collect();
        if let Some(last) = shown.get_mut(SHOWN_RULES) {
            *last = "and more";
        }
        shown.join("; ")
    }

    pub fn decide_address(
        &self,
        address: Address,
        protocol: Protocol,
        port: u16,
    ) -> Result<(Access, RuleRef), Refusal> {
        let layers = self.index.range(address.into());
        self.decide(layers, protocol, port, Reason::AddressNotAllowed)
            .map(|cell| (cell.access, self.cite(cell.rule)))
            .map_err(|refusal| match refusal.rule {
                None if address.is_loopback() => Reason::LoopbackNotAllowed.into(),
                _ => refusal,
            })
    }

    pub fn address_table(&self) -> Vec<(Address, u8, Ports)> {
        self.index.address_table()
    }

    /// The rule for a whole host that leaves an HTTP allow rule nothing to narrow.
    pub fn wider(&self, rule: &Rule) -> Option<&Rule> {
        rule.http.as_ref()?;
        let layers = self.layers(&rule.hosts);
        let covering = |span: &Span<Access>| {
            cell_at(layers.iter().copied(), span.first).filter(|cell| cell.whole.is_open())
        };
        Some(&self.rules[rule.spans().iter().rev().find_map(covering)?.rule as usize])
    }

    /// The deny rule that leaves nothing of an allow rule, if one is quick to find.
    pub fn shadow(&self, rule: &Rule) -> Option<RuleRef> {
        let layers = self.layers(&rule.hosts);
        let deny = rule.spans().iter().try_fold(0, |_, span| {
            match cover(layers.iter().copied(), span, MOST_COMPARED) {
                Cover::Denied(deny) => Some(deny),
                _ => self.sites.denier(&self.rules, rule, span, MOST_COMPARED),
            }
        });
        deny.map(|deny| self.cite(deny))
    }

    /// Whether it is quick to find a port of an allow rule that no rule denies.
    pub fn is_surely_open(&self, rule: &Rule) -> bool {
        let layers = self.layers(&rule.hosts);
        let cover = |span| cover(layers.iter().copied(), span, MOST_COMPARED);
        rule.spans().iter().map(cover).any(|cover| matches!(cover, Cover::Gap))
    }

    /// The layers that cover every one of the hosts.
    fn layers<'a>(&'a self, hosts: &'a Hosts) -> Vec<&'a Layer> {
        match hosts {
            Hosts::Range(range) => self.index.range(*range).collect(),
            _ => self.index.names(hosts).collect(),
        }
    }

    pub fn origin(&self, place: Place) -> String {
        let source = &self.sources[place.source as usize];
        match place.line {
            0 => source.clone(),
            line => format!("{source}:{line}"),
        }
    }

    fn decide<'a>(
        &self,
        layers: impl Iterator<Item = &'a Layer> + Clone,
        protocol: Protocol,
        port: u16,
        unlisted: Reason,
    ) -> Result<Cell, Refusal> {
        match cell_at(layers.clone(), key(protocol, port)) {
            Some(cell) if cell.denies() => Err(self.refusal(Reason::DeniedByRule, cell.rule)),
            Some(cell) => Ok(cell),
            None => {
                let mut reason = unlisted;
                for span in layers.flatten().filter(|span| span.value.allows()) {
                    if span.protocol() == protocol {
                        return Err(Reason::PortNotAllowed.into());
                    }
                    reason = Reason::ProtocolNotAllowed;
                }
                Err(reason.into())
            }
        }
    }

    fn cite(&self, rule: u32) -> RuleRef {
        let rule = &self.rules[rule as usize];
        RuleRef {
            text: rule.text.as_ref().into(),
            origin: self.origin(rule.place),
            hint: rule.hint.as_deref().map(String::from),
            quiet: rule.quiet,
        }
    }

    fn refusal(&self, reason: Reason, rule: u32) -> Refusal {
        Refusal { reason, rule: Some(self.cite(rule)) }
    }
}

fn cell_at<'a>(layers: impl Iterator<Item = &'a Layer>, key: u32) -> Option<Cell> {
    layers.filter_map(|layer| Some(find(layer, key)?.value)).reduce(Cell::and)
}

fn stack<'a>(layers: impl Iterator<Item = &'a Layer>) -> Vec<Span<Cell>> {
    layers.fold(Vec::new(), |above, layer| merge(&above, layer))
}

fn open_ports<'a>(layers: impl Iterator<Item = &'a Layer>) -> Vec<Span<Access>> {
    overlay::<_, (), _>(&stack(layers), &[], |cell, _| {
        Some(cell?.access).filter(|access| access.is_open())
    })
}

/// What deny rules do to a span of ports.
enum Cover {
    /// Every port is denied, and the first by this rule.
    Denied(u32),
    Gap,
    Unknown,
}

/// Follows at most `most` runs of denied ports.
fn cover<'a, T>(
    layers: impl Iterator<Item = &'a Layer> + Clone,
    span: &Span<T>,
    most: usize,
) -> Cover {
    let (mut next, mut first) = (span.first, None);
    for _ in 0..most {
        let mut found = layers.clone().filter_map(|layer| find(layer, next));
        let Some(deny) = found.find(|span| span.value.denies()) else { return Cover::Gap };
        let rule = *first.get_or_insert(deny.value.rule);
        next = deny.last.max(deny.value.denied_to) + 1;
        if next > span.last {
            return Cover::Denied(rule);
        }
    }
    Cover::Unknown
}

/// If deny rules cover every port of `span`, the one that covers its first.
fn denier<'a, T>(layers: impl Iterator<Item = &'a Layer> + Clone, span: &Span<T>) -> Option<u32> {
    match cover(layers, span, usize::MAX) {
        Cover::Denied(rule) => Some(rule),
        Cover::Gap | Cover::Unknown => None,
    }
}
