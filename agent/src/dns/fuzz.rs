//! Fuzz targets for queries, upstream's answers and the hosts file.

use std::time::Duration;

use hickory_proto::op::{Message, OpCode, ResponseCode};

use super::answer::Answer;
use super::request::{Request, Transport, policy_name};
use super::{Config, hosts_entries};
use crate::fuzz::{Target, seeds};

pub const TARGETS: &[Target] = &[
    Target { name: "query", check: query, seeds: || seeds([QUERY]) },
    Target { name: "answer", check: answer, seeds: || seeds(ANSWERS) },
    Target { name: "hosts", check: hosts, seeds: || seeds(NAME_FILES) },
];

/// For the A records of a.example, with EDNS.
const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\x01\x01a\x07example\0\0\x01\0\x01\
                       \0\0\x29\x04\xd0\0\0\0\0\0\0";
/// A CNAME with its target's address, and a name that does not exist.
const ANSWERS: [&[u8]; 2] = [
    b"id\x81\x80\0\x01\0\x02\0\0\0\0\x01a\x07example\0\0\x01\0\x01\
      \xc0\x0c\0\x05\0\x01\0\0\0\x3c\0\x04\x01b\xc0\x0e\
      \xc0\x27\0\x01\0\x01\0\0\0\x3c\0\x04\xc0\0\x02\x01",
    b"id\x81\x83\0\x01\0\0\0\x01\0\0\x01a\x07example\0\0\x01\0\x01\
      \xc0\x0e\0\x06\0\x01\0\0\0\x3c\0\x16\0\0serirefrretrexpimini",
];
const NAME_FILES: [&str; 2] = [
    "127.0.0.1\tlocalhost A.example. # b\n0.0.0.0 c\n::ffff:192.0.2.1 d\n",
    "nameserver fe80::1%lo\nsearch a.example b\noptions ndots:2 timeout:9 use-vc\n",
];

fn query(packet: &[u8]) {
    let mut reply = Vec::new();
    if let Some(request) = Request::read(packet, Transport::Udp, &mut reply) {
        let question = request.question.to_query();
        if let Ok(message) = Message::from_vec(packet) {
            assert_eq!(message.queries, std::slice::from_ref(&question));
        }
        // What goes upstream is the name that was judged.
        if let Some(name) = policy_name(&question.name) {
            let rebuilt = super::request::Question::new(&name, question.query_type).unwrap();
            assert_eq!(rebuilt.as_bytes(), request.question.to_lowercase().as_bytes());
        }
        request.reply_empty(ResponseCode::NXDomain, &mut reply);
    }
    if !reply.is_empty() {
        // An OPT record that was cut short comes back whole.
        assert!(reply.len() <= packet.len() + 4 && reply[..2] == packet[..2]);
        Message::from_vec(&reply).unwrap();
    }
}

/// The client is told of no address but those that are pinned.
fn answer(packet: &[u8]) {
    let upstream = Message::from_vec(packet).ok();
    let Some(upstream) = upstream.filter(|it| it.metadata.op_code == OpCode::Query) else { return };
    let request = Request::read(QUERY, Transport::Tcp, &mut Vec::new()).unwrap();
    let answer = Answer::distil(request.question.to_query(), upstream, Duration::ZERO);
    let Some(answer) = answer else { return };
    let mut reply = Vec::new();
    request.reply(&answer, 7, &mut reply);
    let reply = Message::from_vec(&reply).unwrap();
    let records = || reply.answers.iter().chain(&reply.authorities).chain(&reply.additionals);
    assert!(records().all(|record| record.ttl == 7));
    let told = records().filter_map(|record| record.data.ip_addr()).map(Into::into);
    assert!(answer.addresses.iter().copied().eq(told));
}

fn hosts(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).replace('\r', "");
    let entries: Vec<_> = hosts_entries(&text).collect();
    let tidy: String = entries.iter().map(|(name, ip)| format!("{ip} {name}\n")).collect();
    let from_windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for other in [&tidy, &from_windows, &text.to_ascii_uppercase()] {
        assert_eq!(Vec::from_iter(hosts_entries(other)), entries);
    }
    assert!(!Config::parse(&text, |_| None).servers.is_empty());
}
