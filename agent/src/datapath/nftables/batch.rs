//! Changes and questions for nf_tables, through nftnl.

use std::io;
use std::time::Duration;

use agent_common::Address;
use libc::{NFT_MSG_DELSETELEM, NFT_MSG_NEWSETELEM, NLM_F_CREATE};
use nftnl::{MsgType, Policy, ProtoFamily, nftnl_sys as sys};

use super::expressions::{ANONYMOUS, Expressions, c_name, milliseconds};
use super::gaps::{ELEMENTS_A_MESSAGE, Fields, Message, Object, PAGE, Quiet, fields};
use super::netlink::Netlink;
use super::rule::{Chain, Family, Set, Step};
use crate::datapath::refusal::octets;

const NFT_TABLE_F_OWNER: u32 = 2;

/// Changes to one table, which the kernel makes all at once or not at all.
pub(super) struct Batch<'a> {
    table: &'a str,
    messages: nftnl::Batch,
    /// How many sets it has declared. The count is also the id of the last, within the batch.
    sets: u32,
}

impl<'a> Batch<'a> {
    pub fn new(table: &'a str) -> Self {
        Self { table, messages: nftnl::Batch::with_page_size(PAGE), sets: 0 }
    }

    /// Makes a table that belongs to the socket which commits it.
    pub fn own_table(&mut self) {
        self.table(libc::NFT_MSG_NEWTABLE, NFT_TABLE_F_OWNER);
    }

    /// Makes the table, or takes every rule out of it. Its hooks stay, so no packet slips between two.
    pub fn clear_table(&mut self) {
        self.table(libc::NFT_MSG_NEWTABLE, 0);
        self.add(Message(libc::NFT_MSG_DELRULE, 0, Object::Rule, rules_of(self.table)));
    }

    pub fn remove_table(&mut self) {
        self.table(libc::NFT_MSG_NEWTABLE, 0);
        self.table(libc::NFT_MSG_DELTABLE, 0);
    }

    /// Makes a set. One of pins that is there already is emptied.
    pub fn set(&mut self, set: Set) {
        let named = set_of(self.table, &set.name());
        if let Set::Used(family) = set {
            let sized = named.number(sys::NFTNL_SET_DESC_SIZE, u16::MAX.into());
            return self.declare(sized, family, libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL);
        }
        self.declare(named.clone(), set.family(), libc::NFT_SET_TIMEOUT);
        self.add(Message(NFT_MSG_DELSETELEM, 0, Object::Elements(Vec::new()), named));
    }

    /// Adds addresses, each for a time.
    pub fn insert(&mut self, set: Set, addresses: &[(Address, Duration)]) {
        self.fill(&set_of(self.table, &set.name()), addresses, |&(address, time)| {
            key(address).bytes(sys::NFTNL_SET_ELEM_TIMEOUT, &milliseconds(time))
        });
    }

    pub fn remove(&mut self, set: Set, address: Address) {
        // Removing one that has timed out would fail the batch.
        self.insert(set, &[(address, Duration::ZERO)]);
        self.add(about(NFT_MSG_DELSETELEM, self.table, set, address));
    }

    pub fn chains(&mut self, chains: &[Chain]) {
        let table = nftnl::Table::new(c_name(self.table), ProtoFamily::Inet);
        let declare = |Chain { name, hook, .. }: &Chain| {
            let mut chain = nftnl::Chain::new(c_name(name), &table);
            if let Some((kind, hook, priority)) = *hook {
                chain.set_type(kind);
                chain.set_hook(hook, priority);
                chain.set_policy(Policy::Accept);
            }
            self.messages.add(&Quiet(&chain), MsgType::Add);
            chain
        };
        // All of them first, since a rule may go to a later one.
        let declared: Vec<_> = chains.iter().map(declare).collect();
        for (chain, declared) in chains.iter().zip(&declared) {
            chain.rules.iter().for_each(|steps| self.rule(declared, steps));
        }
    }

    pub fn commit(self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.ask(&Vec::from_iter(&self.messages.finalize()).concat(), |_| {})
    }

    fn add(&mut self, message: Message) {
        self.messages.add(&message, MsgType::Add);
    }

    fn table(&mut self, kind: i32, flags: u32) {
        let named = fields().text(sys::NFTNL_TABLE_NAME, self.table);
        self.add(Message(kind, 0, Object::Table, named.number(sys::NFTNL_TABLE_FLAGS, flags)));
    }

    fn rule(&mut self, chain: &nftnl::Chain<'_>, steps: &[Step]) {
        let mut rule = Expressions(nftnl::Rule::new(chain));
        for step in steps {
            if let Step::ToAny(addresses, _) = step {
                let set = set_of(self.table, ANONYMOUS);
                let sized = set.clone().number(sys::NFTNL_SET_DESC_SIZE, addresses.len() as u32);
                let flags = libc::NFT_SET_ANONYMOUS | libc::NFT_SET_CONSTANT;
                self.declare(sized, Family::of(addresses[0]), flags);
                self.fill(&set.number(sys::NFTNL_SET_ID, self.sets), addresses, |at| key(*at));
            }
            rule = rule.step(step, self.sets);
        }
        self.messages.add(&Quiet(&rule.0), MsgType::Add);
    }

    fn declare(&mut self, set: Fields, family: Family, flags: i32) {
        // The types are those by which `nft list` knows an address.
        let (kind, length) = if family == Family::V4 { (7, 4) } else { (8, 16) };
        self.sets += 1;
        let set = (set.number(sys::NFTNL_SET_ID, self.sets))
            .number(sys::NFTNL_SET_FLAGS, flags as u32)
            .number(sys::NFTNL_SET_KEY_TYPE, kind)
            .number(sys::NFTNL_SET_KEY_LEN, length);
        self.add(Message(libc::NFT_MSG_NEWSET, NLM_F_CREATE, Object::Set, set));
    }

    fn fill<T>(&mut self, set: &Fields, members: &[T], element: impl Fn(&T) -> Fields) {
        for chunk in members.chunks(ELEMENTS_A_MESSAGE) {
            let elements = Object::Elements(chunk.iter().map(&element).collect());
            self.add(Message(NFT_MSG_NEWSETELEM, NLM_F_CREATE, elements, set.clone()));
        }
    }
}

pub(super) fn contains(netlink: &mut Netlink, table: &str, set: Set, address: Address) -> bool {
    netlink.ask(&about(libc::NFT_MSG_GETSETELEM, table, set, address).to_bytes(), |_| {}).is_ok()
}

pub(super) fn count_rules(netlink: &mut Netlink, table: &str) -> io::Result<usize> {
    let mut count = 0;
    let request = Message(libc::NFT_MSG_GETRULE, libc::NLM_F_DUMP, Object::Rule, rules_of(table));
    netlink.ask(&request.to_bytes(), |_| count += 1).map(|()| count)
}

fn rules_of(table: &str) -> Fields {
    fields().text(sys::NFTNL_RULE_TABLE, table)
}

fn set_of(table: &str, name: &str) -> Fields {
    fields().text(sys::NFTNL_SET_TABLE, table).text(sys::NFTNL_SET_NAME, name)
}

fn key(address: Address) -> Fields {
    fields().bytes(sys::NFTNL_SET_ELEM_KEY, &octets(address))
}

/// A message about one element of a set.
fn about(kind: i32, table: &str, set: Set, address: Address) -> Message {
    Message(kind, 0, Object::Elements(vec![key(address)]), set_of(table, &set.name()))
}
