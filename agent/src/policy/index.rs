//! Finds the rules for a name or address at a cost that does not depend on how many there are.

use agent_common::{Access, Address};
use foldhash::HashMap;

use super::address::{IPV4, Prefix};
use super::locator::Hosts;
use super::name::Name;
use super::ports::{Ports, Span, overlay};
use super::rule::{Effect, Rule};

/// What some rules say together about one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cell {
    pub access: Access,
    /// The share of `access` that also holds for a private address.
    pub private: Access,
    /// The shares of those two that come from rules with no path and no methods.
    pub whole: Access,
    pub whole_private: Access,
    /// The rule to report: the first that denies, or else the first that allows the most.
    pub rule: u32,
    /// All is denied from here up to this key, by whichever rules. It saves a walk over them.
    pub denied_to: u32,
}

impl Cell {
    pub fn denies(self) -> bool {
        self.access.has(Access::DENY)
    }

    pub fn allows(self) -> bool {
        !matches!(self.access, Access::NONE | Access::DENY)
    }

    pub fn and(self, later: Self) -> Self {
        let rank = |cell: Self| (cell.denies(), cell.whole != Access::NONE);
        let overruled = rank(later) > rank(self);
        Self {
            access: self.access | later.access,
            private: self.private | later.private,
            whole: self.whole | later.whole,
            whole_private: self.whole_private | later.whole_private,
            rule: if overruled { later.rule } else { self.rule },
            denied_to: self.denied_to.max(later.denied_to),
        }
    }
}

/// The rules of one host pattern, as sorted, disjoint spans.
pub(super) type Layer = [Span<Cell>];

pub(super) fn merge(first: &Layer, later: &Layer) -> Vec<Span<Cell>> {
    overlay(first, later, |a, b| a.into_iter().chain(b).reduce(Cell::and))
}

/// A value for each pattern of names.
#[derive(Clone, Debug, Default)]
pub(super) struct Patterns<T> {
    exact: HashMap<Name, T>,
    below: HashMap<Name, T>,
    public: Option<T>,
}

impl<T: Default> Patterns<T> {
    /// `None` for a range of addresses.
    pub fn entry(&mut self, hosts: &Hosts) -> Option<&mut T> {
        Some(match hosts {
            Hosts::Exact(name) => self.exact.entry(name.clone()).or_default(),
            Hosts::Below(name) => self.below.entry(name.clone()).or_default(),
            Hosts::Public => self.public.get_or_insert_default(),
            Hosts::Range(_) => return None,
        })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.exact.values_mut().chain(self.below.values_mut()).chain(&mut self.public)
    }

    /// The patterns that cover a name, the most specific first.
    pub fn covering<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a T> + Clone {
        self.exact.get(name).into_iter().chain(self.wildcards(name))
    }

    /// The patterns that cover every name of a pattern, the most specific first.
    pub fn around<'a>(&'a self, hosts: &'a Hosts) -> impl Iterator<Item = &'a T> {
        let (own, name) = match hosts {
            Hosts::Exact(name) => (self.exact.get(name), Some(name)),
            Hosts::Below(name) => (self.below.get(name), Some(name)),
            Hosts::Public => (self.public.as_ref(), None),
            Hosts::Range(_) => (None, None),
        };
        own.into_iter().chain(name.into_iter().flat_map(|name| self.wildcards(name)))
    }

    fn wildcards<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a T> + Clone {
        let below = name.parents().filter_map(|parent| self.below.get(parent));
        below.chain(self.public.as_ref().filter(|_| name.is_public()))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    names: Patterns<Vec<Span<Cell>>>,
    ranges: HashMap<Prefix, Vec<Span<Cell>>>,
    /// The prefix lengths in use, longest first.
    lengths: Vec<u8>,
}

impl Index {
    pub fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for (number, rule) in (0..).zip(rules) {
            // It denies some requests, and so closes no port.
            if rule.http.is_some() && rule.effect == Effect::Deny {
                continue;
            }
            let spans = rule.spans();
            let cells = |unchecked: bool| {
                spans.iter().map(move |span| {
                    let access = match span.value {
                        access if unchecked && access.is_open() && !rule.proxy => Access::UNCHECKED,
                        access => access,
                    };
                    let share = |holds| if holds { access } else { Access::NONE };
                    let whole = rule.http.is_none() && !rule.proxy;
                    span.with(Cell {
                        access,
                        private: share(rule.private),
                        whole: share(whole),
                        whole_private: share(whole && rule.private),
                        rule: number,
                        denied_to: 0,
                    })
                })
            };
            // Clients reach `localhost` without asking any resolver, so no pin would open it.
            let is_localhost = rule.hosts.is_localhost();
            if is_localhost {
                for address in [Address::LOOPBACK_V4, Address::LOOPBACK_V6] {
                    let layer = index.ranges.entry(address.into()).or_default();
                    layer.extend(cells(true));
                }
            }
            if let Hosts::Range(range) = rule.hosts {
                index.ranges.entry(range).or_default().extend(cells(false));
            } else if let Some(layer) = index.names.entry(&rule.hosts) {
                layer.extend(cells(is_localhost));
            }
        }

        for layer in index.names.values_mut().chain(index.ranges.values_mut()) {
            if !is_flat(layer) {
                *layer = flatten(layer);
            }
            let adjoin = |a: &Span<Cell>, b: &Span<Cell>| {
                a.value.denies() && b.value.denies() && a.last + 1 == b.first
            };
            for run in layer.chunk_by_mut(adjoin).filter(|run| run.len() > 1) {
                let end = run[run.len() - 1].last;
                run.iter_mut().for_each(|span| span.value.denied_to = end);
            }
        }
        index.lengths = index.ranges.keys().map(|range| range.length).collect();
        index.lengths.sort_unstable_by(|a, b| b.cmp(a));
        index.lengths.dedup();
        index
    }

    /// The layers that cover a name, the most specific first.
    pub fn name<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Layer> + Clone {
        self.names.covering(name).map(Vec::as_slice)
    }

    /// The layers that cover every name of a pattern.
    pub fn names<'a>(&'a self, hosts: &'a Hosts) -> impl Iterator<Item = &'a Layer> {
        self.names.around(hosts).map(Vec::as_slice)
    }

    /// The layers that cover the whole of a range, the most specific first.
    pub fn range(&self, range: Prefix) -> impl Iterator<Item = &Layer> + Clone {
        let shortest = if range.is_v4() { IPV4.length } else { 0 };
        (self.lengths.iter())
            .filter(move |length| (shortest..=range.length).contains(length))
            .filter_map(move |length| self.ranges.get(&range.shortened(*length)))
            .map(Vec::as_slice)
    }

    /// One entry for each range, holding what all the ranges around it say too.
    pub fn address_table(&self) -> Vec<(Address, u8, Ports)> {
        let mut ranges: Vec<(Prefix, &Layer)> =
            (self.ranges.iter()).map(|(range, layer)| (*range, layer.as_slice())).collect();
        // An empty entry keeps `::/0` from matching the mapped form of IPv4.
        let spills = |range: &Prefix| !range.is_v4() && IPV4.shortened(range.length) == *range;
        if !self.ranges.contains_key(&IPV4) && self.ranges.keys().any(spills) {
            ranges.push((IPV4, &[]));
        }
        ranges.sort_unstable_by_key(|(range, _)| *range);

        let mut around: Vec<(Prefix, Ports)> = Vec::new();
        let mut table = Vec::with_capacity(ranges.len());
        for (range, layer) in ranges {
            around.retain(|(outer, _)| range.shortened(outer.length) == *outer);
            let inherited = match around.last() {
                Some((outer, ports)) if outer.contains(range) => ports.spans(),
                _ => &[],
            };
            let ports = Ports::from_spans(overlay(inherited, layer, |outer, cell| {
                let access = outer.unwrap_or_default() | cell.map_or(Access::NONE, |c| c.access);
                Some(if access.is_open() { access } else { Access::DENY })
            }));
            table.push((range.address(), range.length, ports.clone()));
            around.push((range, ports));
        }
        table
    }
}

fn is_flat(spans: &[Span<Cell>]) -> bool {
    spans.is_sorted_by(|a, b| a.last < b.first)
}

/// Halving keeps thousands of rules for one host from costing their square.
fn flatten(spans: &[Span<Cell>]) -> Vec<Span<Cell>> {
    if is_flat(spans) {
        return spans.to_vec();
    }
    let (first, later) = spans.split_at(spans.len() / 2);
    merge(&flatten(first), &flatten(later))
}
