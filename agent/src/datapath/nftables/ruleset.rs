//! The rules that guard a whole network namespace, as plain data.
//!
//! `classify` judges a flow before NAT, and leaves the verdict in its connection mark. `redirect`
//! sends lookups and checked ports to the engine. `leave` comes after NAT and lets out only what
//! was judged direct, so a flow that was not redirected after all goes nowhere.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use agent_common::maps::Doors;
use agent_common::{Access, Address, Protocol};
use nftnl::ChainType::{Filter, Nat};
use nftnl::Hook;

use super::rule::Step::{self, *};
use super::rule::{ACK, Chain, FAMILIES, Family, ICMP_V6, SYN, Set, TCP, UDP};
use crate::policy::Ports;

/// On the engine's own sockets. Setting a mark takes a capability.
pub(super) const ENGINE_MARK: u32 = 0x6577_616c;
/// Where Docker's embedded resolver listens, on a port of its choice.
pub const DOCKER_RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);

// Connection marks.
const LOOKUP: u32 = 0x6500_0001;
const RELAYED: u32 = 0x6500_0002;
const INBOUND: u32 = 0x6500_0003;
/// A verdict holds for one direction of a flow: any user can begin one from another host's IPv6
/// address, and then answer it. The rest of the mark is the generation of the policy.
const DIRECT: [(Step, u32); 2] = [(Original, 0x7700_0000), (Reply, 0x7600_0000)];
const KIND: u32 = 0xff00_0000;

const ROOT: u32 = 0;
const DNS: RangeInclusive<u16> = 53..=53;

/// All that the rules are made from, but the pins.
pub(super) struct Plan {
    /// The policy's table of prefixes.
    pub addresses: Vec<(Address, u8, Ports)>,
    pub audit: bool,
    /// From then on no rule of the policy holds.
    pub deadline: Option<jiff::Timestamp>,
    pub doors: [Doors; 2],
    pub has_docker_resolver: bool,
    /// The user that the host's root, and so dockerd, shows as. It is not 0 in a user namespace.
    pub host_root: u32,
    /// Flows that were allowed under another are judged again at their next packet.
    pub generation: u32,
}

fn goto(chain: &str) -> Step {
    Goto(chain.to_owned())
}

fn marked(mark: u32) -> Step {
    Marked(u32::MAX, mark)
}

fn to(address: Address) -> Step {
    To(address, if address.is_v4() { 32 } else { 128 })
}

fn docker_resolver() -> Address {
    std::net::IpAddr::from(DOCKER_RESOLVER).into()
}

/// A rule for each way in which a packet can be of a span, between `before` and `verdict`.
fn span(
    before: &[Step],
    protocol: Protocol,
    ports: &RangeInclusive<u16>,
    verdict: &str,
) -> Vec<Vec<Step>> {
    let tests = match protocol {
        Protocol::Icmp => vec![
            vec![Version(Family::V4), Transport(Protocol::Icmp as u8), IcmpType(8..=8)],
            vec![Version(Family::V6), Transport(ICMP_V6), IcmpType(128..=128)],
        ],
        _ => vec![vec![Transport(protocol as u8), Port(ports.clone())]],
    };
    tests.iter().map(|tests| [before, tests, &[goto(verdict)]].concat()).collect()
}

/// Where an open port's traffic goes. The kernel reads no server name here, so the relay does.
fn way(protocol: Protocol, access: Access) -> &'static str {
    match protocol {
        Protocol::Tcp if access.has(Access::RELAY) || !access.has(Access::UNCHECKED) => "relay",
        _ if access.has(Access::RELAY) => "refuse",
        _ => "direct",
    }
}

impl Plan {
    /// `pinned` lists the sets of ports that pins open.
    pub fn chains(&self, pinned: &[Ports]) -> Vec<Chain> {
        let chain = |name: &str, rules| Chain { name: name.to_owned(), hook: None, rules };
        let base = |name, kind, hook, priority, rules| Chain {
            hook: Some((kind, hook, priority)),
            ..chain(name, rules)
        };
        let reject = || vec![vec![Transport(TCP), Reset], vec![Prohibit]];
        let allow = |before: &[Step]| {
            let rule = |(way, mark)| [before, &[way, Mark(mark), Accept]].concat();
            self.direct().map(rule).to_vec()
        };
        let denied = || vec![vec![Log { allowed: false }]];
        let inbound = vec![
            vec![FromElsewhere, New, Transport(TCP), TcpFlags(SYN | ACK, SYN), Mark(INBOUND)],
            vec![FromElsewhere, New, NotTransport(TCP), Mark(INBOUND)],
        ];
        let direct = [allow(&[ToLoopback]), vec![vec![Log { allowed: true }]], allow(&[])].concat();
        // A socket that is bound to a device keeps to it, even when it is redirected.
        let astray = vec![
            vec![ToLoopback, Accept],
            vec![to(Address::LOOPBACK_V4), Discard],
            vec![to(Address::LOOPBACK_V6), Discard],
        ];
        let refuse = [denied(), if self.audit { allow(&[]) } else { reject() }].concat();
        let forward = if self.audit { denied() } else { [denied(), reject()].concat() };
        let mut chains = vec![
            base("zone", Filter, Hook::Out, -300, vec![vec![PacketMark(ENGINE_MARK), OwnZone]]),
            base("inbound", Filter, Hook::In, -150, inbound),
            base("classify", Filter, Hook::Out, -150, self.classify()),
            // Ahead of Docker's own translation of port 53.
            base("redirect", Nat, Hook::Out, -110, self.redirect()),
            base("leave", Filter, Hook::Out, 200, self.leave()),
            base("astray", Filter, Hook::PostRouting, 200, astray),
            base("forward", Filter, Hook::Forward, -150, forward),
            chain("direct", direct),
            chain("relay", vec![vec![Mark(RELAYED), Accept]]),
            chain("refuse", refuse),
            chain("stop", [denied(), reject()].concat()),
            chain("opened", opened(pinned)),
            chain("by-name", by_name(pinned)),
        ];
        chains.extend(self.by_address().into_iter().map(|(name, rules)| chain(&name, rules)));
        chains
    }

    fn direct(&self) -> [(Step, u32); 2] {
        DIRECT.map(|(way, kind)| (way, kind | self.generation & !KIND))
    }

    /// What is not the sandbox's own traffic, and so passes both before NAT and after.
    fn exempt(&self) -> Vec<Vec<Step>> {
        let mut rules = vec![
            vec![PacketMark(ENGINE_MARK), NotBy(ROOT), goto("stop")],
            vec![PacketMark(ENGINE_MARK), Accept],
            // What the relay gives a client, which is most of all packets.
            vec![marked(RELAYED), Reply, ToLoopback, Accept],
        ];
        // Neighbour discovery and its multicast groups. No ordinary socket can send these.
        for types in [130..=136, 143..=143] {
            rules.push(vec![Version(Family::V6), Transport(ICMP_V6), IcmpType(types), Accept]);
        }
        rules
    }

    /// dockerd asks its own upstream from inside this namespace, as root.
    fn docker_upstream(&self) -> Vec<Vec<Step>> {
        let rule = |protocol| vec![By(ROOT), Transport(protocol), Port(DNS), Accept];
        if self.has_docker_resolver { vec![rule(UDP), rule(TCP)] } else { Vec::new() }
    }

    /// A user who could pass for the engine's upstream would choose what its names open.
    fn impostors(&self) -> Vec<Vec<Step>> {
        let server = |protocol| vec![Transport(protocol), FromPort(*DNS.start()), ToLoopback];
        let docker = vec![Source(docker_resolver()), NotBy(self.host_root)];
        let refuse = |tests| [tests, vec![NotBy(ROOT), goto("stop")]].concat();
        [server(UDP), server(TCP), docker].map(refuse).into()
    }

    fn classify(&self) -> Vec<Vec<Step>> {
        let lookups = |before: &[Step]| {
            let rule = |protocol| [Transport(protocol), Port(DNS), Mark(LOOKUP), Accept];
            vec![[before, &rule(UDP)].concat(), [before, &rule(TCP)].concat()]
        };
        let odd_v6 = [TCP, UDP, ICMP_V6].map(|protocol| HeaderIsNot(6, protocol));
        [
            self.exempt(),
            self.impostors(),
            vec![vec![ToLoopback, Reply, Accept], vec![marked(INBOUND), Accept]],
            lookups(&[ToLoopback]),
            self.docker_upstream(),
            lookups(&[]),
            vec![
                vec![to(docker_resolver()), goto("stop")],
                vec![ToLoopback, Invalid, Accept],
                vec![Invalid, Discard],
                // Options and extension headers can name a further destination.
                vec![Version(Family::V4), HeaderIsNot(0, 0x45), goto("refuse")],
                [&[Version(Family::V6)], &odd_v6[..], &[goto("refuse")]].concat(),
            ],
            self.direct().map(|(way, mark)| vec![marked(mark), way, Accept]).into(),
            vec![vec![marked(RELAYED), Accept], vec![goto("by-address")]],
        ]
        .concat()
    }

    fn redirect(&self) -> Vec<Vec<Step>> {
        let mut rules = Vec::new();
        for (family, doors) in FAMILIES.into_iter().zip(self.doors) {
            let ways = [
                (LOOKUP, UDP, doors.dns_udp[0]),
                (LOOKUP, TCP, doors.dns_tcp),
                (RELAYED, TCP, doors.relay),
            ];
            for (mark, protocol, door) in ways.into_iter().filter(|&(.., door)| door != 0) {
                rules.push(vec![
                    marked(mark),
                    Version(family),
                    Transport(protocol),
                    Redirect(door),
                ]);
            }
        }
        rules
    }

    fn leave(&self) -> Vec<Vec<Step>> {
        let in_time = Vec::from_iter(self.deadline.filter(|_| !self.audit).map(Before));
        let direct = |(way, kind)| [&[Marked(KIND, kind), way], &in_time[..], &[Accept]].concat();
        [
            self.exempt(),
            vec![vec![to(docker_resolver()), goto("stop")], vec![ToLoopback, Reply, Accept]],
            self.docker_upstream(),
            vec![
                vec![Transport(UDP), Port(DNS), goto("stop")],
                vec![Transport(TCP), Port(DNS), goto("stop")],
                // Only now, since a resolver's late answer looks like a call.
                vec![marked(INBOUND), Accept],
            ],
            DIRECT.map(direct).into(),
            vec![
                vec![ToLoopback, Accept],
                // A redirected packet still shows the interface that it was first routed to.
                vec![to(Address::LOOPBACK_V4), Accept],
                vec![to(Address::LOOPBACK_V6), Accept],
                vec![New, goto("stop")],
            ],
            // Past the deadline, an open flow waits for the engine, which may only be late.
            DIRECT.map(|(way, kind)| vec![Marked(KIND, kind), way, Discard]).into(),
            vec![vec![goto("stop")]],
        ]
        .concat()
    }

    /// The longest prefix decides. What it leaves open is up to the pins.
    fn by_address(&self) -> Vec<(String, Vec<Vec<Step>>)> {
        let (mut known, mut indexes) = (Vec::new(), HashMap::new());
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (address, bits, ports) in &self.addresses {
            let index = *indexes.entry(ports).or_insert_with(|| {
                known.push(ports);
                known.len() - 1
            });
            let bits = if address.is_v4() { bits - 96 } else { *bits };
            alike.entry((Reverse(bits), address.is_v4(), index)).or_default().push(*address);
        }
        let mut rules = Vec::new();
        for ((Reverse(bits), _, index), all) in alike {
            let test = if let [only] = all[..] { To(only, bits) } else { ToAny(all, bits) };
            rules.push(vec![test, Goto(format!("ports-{index}"))]);
        }
        rules.push(vec![goto("by-name")]);
        let of_ports = |(index, ports): (usize, &Ports)| {
            let rules = ports.ranges().flat_map(|(protocol, ports, access)| {
                let verdict = match access {
                    _ if !access.is_open() => "refuse",
                    _ if access.is_direct() => "opened",
                    _ => way(protocol, access),
                };
                span(&[], protocol, &ports, verdict)
            });
            (format!("ports-{index}"), rules.chain([vec![goto("by-name")]]).collect())
        };
        let chains = known.into_iter().enumerate().map(of_ports);
        chains.chain([("by-address".to_owned(), rules)]).collect()
    }
}

/// A rule for each span of each set of pins that `wanted` picks.
fn pin_rules(pinned: &[Ports], wanted: fn(Access) -> bool) -> Vec<Vec<Step>> {
    let mut rules = Vec::new();
    for (index, ports) in pinned.iter().enumerate() {
        for family in FAMILIES {
            let is_pinned = [In(Set::Pins(family, index))];
            rules.push([&is_pinned[..], &[Note(Set::Used(family))]].concat());
            for (protocol, ports, access) in ports.ranges().filter(|span| wanted(span.2)) {
                rules.extend(span(&is_pinned, protocol, &ports, way(protocol, access)));
            }
        }
    }
    rules
}

/// An address rule cannot take a name's traffic past the relay.
fn opened(pinned: &[Ports]) -> Vec<Vec<Step>> {
    [pin_rules(pinned, |access| access.has(Access::RELAY)), vec![vec![goto("direct")]]].concat()
}

fn by_name(pinned: &[Ports]) -> Vec<Vec<Step>> {
    let loopback = vec![vec![ToLoopback, goto("opened")]];
    [loopback, pin_rules(pinned, Access::is_open), vec![vec![goto("refuse")]]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(addresses: Vec<(Address, u8, Ports)>) -> Plan {
        let doors = Default::default();
        Plan {
            addresses,
            audit: false,
            deadline: None,
            doors,
            has_docker_resolver: false,
            host_root: 0,
            generation: 1,
        }
    }

    fn rules(plan: &Plan, pinned: &[Ports], name: &str) -> Vec<Vec<Step>> {
        plan.chains(pinned).into_iter().find(|chain| chain.name == name).unwrap().rules
    }

    #[test]
    fn only_a_port_that_checks_nothing_goes_past_the_relay() {
        for flags in 1..=u8::MAX {
            let access = Access(flags);
            let pinned = [Ports::new(Protocol::Tcp, 443..=443, access)];
            let rules = rules(&plan(Vec::new()), &pinned, "by-name");
            let has = |verdict| rules.iter().any(|rule| rule.last() == Some(&goto(verdict)));
            let is_direct = access.is_direct() && access.has(Access::UNCHECKED);
            assert_eq!((has("direct"), has("relay")), (is_direct, access.is_open() && !is_direct));
        }
    }

    #[test]
    fn the_longest_prefix_comes_first_and_has_the_last_word() {
        let address = |text: &str| Address::from(text.parse::<std::net::IpAddr>().unwrap());
        let open = Ports::new(Protocol::Tcp, 7..=7, Access::UNCHECKED);
        let (wide, narrow) = (address("198.51.100.0"), address("198.51.100.128"));
        let alike = address("203.0.113.0");
        let closed = Ports::default();
        let plan = plan(vec![(wide, 120, open.clone()), (narrow, 121, closed), (alike, 120, open)]);

        let expected = [
            vec![To(narrow, 25), goto("ports-1")],
            vec![ToAny(vec![wide, alike], 24), goto("ports-0")],
        ];
        assert_eq!(rules(&plan, &[], "by-address")[..2], expected);
        assert_eq!(rules(&plan, &[], "ports-1"), [[goto("by-name")]]);
    }
}
