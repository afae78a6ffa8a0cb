//! Spells a rule's steps as nftnl's expressions, which all work on one register.

use std::ffi::{CStr, CString};
use std::net::Ipv6Addr;
use std::time::Duration;

use agent_common::Address;
use nftnl::expr::{
    Bitwise, Cmp, CmpOp, Conntrack, IcmpCode, Immediate, Meta, Register, RejectionType, States,
    Verdict,
};
use nftnl::{Rule, nftnl_sys as sys};

use super::gaps::{Expression, Fields, fields};
use super::packets::{ALLOWED, DENIED, GROUP};
use super::rule::{Family, Step};
use crate::datapath::refusal::octets;

/// The name of a set that belongs to one rule, and goes with it. The kernel fills in a number.
pub(super) const ANONYMOUS: &str = "__set%d";
/// How long a use of an address counts towards the renewal of its pin.
const USE_LASTS: Duration = Duration::from_secs(15 * 60);
const REGISTER: u32 = libc::NFT_REG_1 as u32;
const NFT_CT_ZONE: u32 = 17;
const NFT_META_TIME_NS: u32 = 30;
const LOOPBACK: u32 = 1;
const ORIGINAL: u8 = 0;
const REPLY: u8 = 1;

/// No time at all would mean for ever.
pub(super) fn milliseconds(time: Duration) -> [u8; 8] {
    (time.as_millis() as u64).max(100).to_ne_bytes()
}

pub(super) fn c_name(name: &str) -> CString {
    CString::new(name).expect("our names hold no NUL")
}

pub(super) struct Expressions<'a>(pub Rule<'a>);

impl Expressions<'_> {
    /// `own_set` is the id of the rule's anonymous set, if it has one.
    pub fn step(self, step: &Step, own_set: u32) -> Self {
        let word = u32::to_ne_bytes;
        match step {
            Step::Version(family) => self.version(*family),
            Step::Transport(protocol) => self.add(Meta::L4Proto).equals(&[*protocol]),
            Step::NotTransport(protocol) => self.add(Meta::L4Proto).differs(&[*protocol]),
            Step::Port(ports) => self
                .transport(2, 2)
                .within(&ports.start().to_be_bytes(), &ports.end().to_be_bytes()),
            Step::FromPort(port) => self.transport(0, 2).equals(&port.to_be_bytes()),
            Step::IcmpType(types) => {
                self.transport(0, 1).within(&[*types.start()], &[*types.end()])
            }
            Step::TcpFlags(mask, flags) => self.transport(13, 1).mask(&[*mask]).equals(&[*flags]),
            Step::Source(address) => self.source(Family::of(*address)).equals(&octets(*address)),
            Step::To(address, bits) => self.prefix(*address, *bits).equals(&octets(*address)),
            Step::ToAny(addresses, bits) => {
                self.prefix(addresses[0], *bits).lookup(ANONYMOUS, Some(own_set))
            }
            Step::In(set) => self.destination(set.family()).lookup(&set.name(), None),
            Step::HeaderIsNot(offset, byte) => self.network(*offset, 1).differs(&[*byte]),
            Step::ToLoopback => self.add(Meta::Oif).equals(&word(LOOPBACK)),
            Step::FromElsewhere => self.add(Meta::Iif).differs(&word(LOOPBACK)),
            Step::PacketMark(mark) => self.add(Meta::Mark { set: false }).equals(&word(*mark)),
            Step::By(user) => self.add(Meta::SkUid).equals(&word(*user)),
            Step::NotBy(user) => self.add(Meta::SkUid).differs(&word(*user)),
            Step::Marked(mask, mark) => {
                self.add(Conntrack::Mark { set: false }).mask(&word(*mask)).equals(&word(*mark))
            }
            Step::Before(time) => {
                let time = u64::try_from(time.as_nanosecond()).unwrap_or(u64::MAX);
                self.clock().add(Cmp::new(CmpOp::Lt, &time.to_be_bytes()[..]))
            }
            Step::New => self.state(States::NEW),
            Step::Invalid => self.state(States::INVALID),
            Step::Original => self.direction(ORIGINAL),
            Step::Reply => self.direction(REPLY),
            Step::Mark(mark) => self.constant(*mark).add(Conntrack::Mark { set: true }),
            Step::OwnZone => {
                let zone = (fields().number(sys::NFTNL_EXPR_CT_KEY, NFT_CT_ZONE))
                    .number(sys::NFTNL_EXPR_CT_SREG, REGISTER);
                // For the first direction only, since nothing marks the replies.
                self.constant(GROUP).other(c"ct", zone.bytes(sys::NFTNL_EXPR_CT_DIR, &[ORIGINAL]))
            }
            Step::Note(set) => {
                let update = (fields().text(sys::NFTNL_EXPR_DYNSET_SET_NAME, &set.name()))
                    .number(sys::NFTNL_EXPR_DYNSET_OP, libc::NFT_DYNSET_OP_UPDATE as u32)
                    .number(sys::NFTNL_EXPR_DYNSET_SREG_KEY, REGISTER)
                    .bytes(sys::NFTNL_EXPR_DYNSET_TIMEOUT, &milliseconds(USE_LASTS));
                self.destination(set.family()).other(c"dynset", update)
            }
            Step::Log { allowed } => {
                let prefix = if *allowed { ALLOWED } else { DENIED };
                let log = fields().bytes(sys::NFTNL_EXPR_LOG_GROUP, &GROUP.to_ne_bytes());
                self.other(c"log", log.text(sys::NFTNL_EXPR_LOG_PREFIX, prefix))
            }
            Step::Accept => self.add(Verdict::Accept),
            Step::Discard => self.add(Verdict::Drop),
            Step::Goto(chain) => self.add(Verdict::Goto { chain: c_name(chain) }),
            Step::Reset => self.add(Verdict::Reject(RejectionType::TcpRst)),
            Step::Prohibit => {
                self.add(Verdict::Reject(RejectionType::Icmp(IcmpCode::AdminProhibited)))
            }
            Step::Redirect(port) => (self.constant(port.to_be()))
                .other(c"redir", fields().number(sys::NFTNL_EXPR_REDIR_REG_PROTO_MIN, REGISTER)),
        }
    }

    fn add(mut self, expression: impl nftnl::expr::Expression) -> Self {
        self.0.add_expr(&expression);
        self
    }

    fn other(self, name: &'static CStr, fields: Fields) -> Self {
        self.add(Expression(name, fields))
    }

    fn version(self, family: Family) -> Self {
        let number = if family == Family::V4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
        self.add(Meta::NfProto).equals(&[number as u8])
    }

    /// nftnl's own asks for bits, and hands them to the kernel as bytes.
    fn payload(self, base: i32, offset: u32, length: u32) -> Self {
        let load = (fields().number(sys::NFTNL_EXPR_PAYLOAD_DREG, REGISTER))
            .number(sys::NFTNL_EXPR_PAYLOAD_BASE, base as u32)
            .number(sys::NFTNL_EXPR_PAYLOAD_OFFSET, offset)
            .number(sys::NFTNL_EXPR_PAYLOAD_LEN, length);
        self.other(c"payload", load)
    }

    fn network(self, offset: u32, length: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length)
    }

    fn transport(self, offset: u32, length: u32) -> Self {
        self.payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length)
    }

    fn source(self, family: Family) -> Self {
        let (offset, length) = if family == Family::V4 { (12, 4) } else { (8, 16) };
        self.version(family).network(offset, length)
    }

    fn destination(self, family: Family) -> Self {
        let (offset, length) = if family == Family::V4 { (16, 4) } else { (24, 16) };
        self.version(family).network(offset, length)
    }

    /// The first bits of a destination of the same family as `like`.
    fn prefix(self, like: Address, bits: u8) -> Self {
        let mask = Ipv6Addr::from_bits(u128::MAX.checked_shl(128 - u32::from(bits)).unwrap_or(0));
        self.destination(Family::of(like)).mask(&mask.octets()[..octets(like).len()])
    }

    fn state(self, state: States) -> Self {
        self.add(Conntrack::State).mask(&state.bits().to_ne_bytes()).differs(&[0; 4])
    }

    /// Nanoseconds on the wall clock, with the most significant byte first, as comparisons want it.
    fn clock(self) -> Self {
        let load = fields().number(sys::NFTNL_EXPR_META_KEY, NFT_META_TIME_NS);
        let turn = (fields().number(sys::NFTNL_EXPR_BYTEORDER_SREG, REGISTER))
            .number(sys::NFTNL_EXPR_BYTEORDER_DREG, REGISTER)
            .number(sys::NFTNL_EXPR_BYTEORDER_OP, libc::NFT_BYTEORDER_HTON as u32)
            .number(sys::NFTNL_EXPR_BYTEORDER_LEN, 8)
            .number(sys::NFTNL_EXPR_BYTEORDER_SIZE, 8);
        self.other(c"meta", load.number(sys::NFTNL_EXPR_META_DREG, REGISTER))
            .other(c"byteorder", turn)
    }

    fn direction(self, direction: u8) -> Self {
        let load = fields().number(sys::NFTNL_EXPR_CT_KEY, libc::NFT_CT_DIRECTION as u32);
        self.other(c"ct", load.number(sys::NFTNL_EXPR_CT_DREG, REGISTER)).equals(&[direction])
    }

    fn lookup(self, set: &str, id: Option<u32>) -> Self {
        let mut lookup = fields().text(sys::NFTNL_EXPR_LOOKUP_SET, set);
        if let Some(id) = id {
            lookup = lookup.number(sys::NFTNL_EXPR_LOOKUP_SET_ID, id);
        }
        self.other(c"lookup", lookup.number(sys::NFTNL_EXPR_LOOKUP_SREG, REGISTER))
    }

    fn mask(self, mask: &[u8]) -> Self {
        self.add(Bitwise::new(mask, &[0_u8; 16][..mask.len()]))
    }

    fn equals(self, with: &[u8]) -> Self {
        self.add(Cmp::new(CmpOp::Eq, with))
    }

    fn differs(self, with: &[u8]) -> Self {
        self.add(Cmp::new(CmpOp::Neq, with))
    }

    fn within(self, first: &[u8], last: &[u8]) -> Self {
        self.add(Cmp::new(CmpOp::Gte, first)).add(Cmp::new(CmpOp::Lte, last))
    }

    fn constant<T>(self, value: T) -> Self {
        self.add(Immediate::new(value, Register::Reg1))
    }
}
