//! Caching, transports, failures and limits.

use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Edns, Message, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, RecordType};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use super::rig::*;
use crate::dns::answer::Answer;
use crate::dns::request::{Request, Transport};
use crate::dns::resolver::MAX_WAITING;
use crate::dns::{Client, Config};
use crate::policy::Reason;

const POLICY: &str = "network.allow = ['ok.example', '*.wild.example']";

fn good() -> Script {
    always(vec![record("ok.example", "198.51.100.2")])
}

fn silent() -> Script {
    Arc::new(|_, _| Vec::new())
}

fn client(rig: &Rig) -> Client {
    Client { peer: rig.address, listener_port: rig.address.port() }
}

#[tokio::test]
async fn the_ttl_counts_down_and_then_upstream_is_asked_again() {
    let rig = Rig::new(POLICY, [good()]).await;
    for (wait, ttl, queries) in [(0, 300, 1), (100, 200, 1), (199, 1, 1), (1, 300, 2)] {
        rig.wait(wait);
        let reply = rig.ask("ok.example", RecordType::A).await;
        assert_eq!((reply.answers[0].ttl, rig.upstream_queries()), (ttl, queries));
    }
}

#[tokio::test]
async fn absence_is_cached_for_as_long_as_the_soa_says() {
    for code in [ResponseCode::NoError, ResponseCode::NXDomain] {
        let upstream = script(move |reply| {
            reply.metadata.response_code = code;
            reply.add_authority(soa(30));
        });
        let rig = Rig::new(POLICY, [upstream]).await;
        for (wait, ttl, queries) in [(0, 30, 1), (29, 1, 1), (1, 30, 2)] {
            rig.wait(wait);
            let reply = rig.ask("ok.example", RecordType::AAAA).await;
            assert_eq!((reply.metadata.response_code, reply.answers.len()), (code, 0));
            assert_eq!((reply.authorities[0].ttl, rig.upstream_queries()), (ttl, queries));
        }
    }
}

#[tokio::test]
async fn a_failing_server_gives_way_to_the_next_and_then_to_servfail() {
    let rig = Rig::new(POLICY, [code(ResponseCode::Refused), silent(), good()]).await;
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.2"]);

    let rig = Rig::new(POLICY, [code(ResponseCode::Refused), code(ResponseCode::ServFail)]).await;
    assert_eq!(
        rig.ask("ok.example", RecordType::A).await.metadata.response_code,
        ResponseCode::ServFail
    );
    assert_eq!((rig.upstream_queries(), rig.denials()), (2, vec![]));
}

#[tokio::test]
async fn an_empty_reply_is_final_only_from_a_server_that_would_know() {
    let empty = |recurses| script(move |reply| reply.metadata.recursion_available = recurses);
    for (servers, addresses) in
        [(vec![empty(false), good()], 1), (vec![empty(true), good()], 0), (vec![empty(false)], 0)]
    {
        let reply = Rig::new(POLICY, servers).await.ask("ok.example", RecordType::A).await;
        assert_eq!(reply.metadata.response_code, ResponseCode::NoError);
        assert_eq!(reply.answers.len(), addresses);
    }
}

#[test]
fn only_the_first_three_servers_count() {
    let text: String = (1..=4).map(|last| format!("nameserver 192.0.2.{last}\n")).collect();
    let servers = Config::parse(&text, |_| None).servers;
    assert_eq!(servers, [1, 2, 3].map(|last| ([192, 0, 2, last], 53).into()));
}

#[tokio::test]
async fn a_server_without_edns_is_asked_without_it() {
    let old = script(|reply| match reply.edns.take() {
        Some(_) => {
            (reply.metadata.response_code, reply.queries) = (ResponseCode::FormErr, Vec::new())
        }
        None => reply.answers.push(record("ok.example", "198.51.100.2")),
    });
    let rig = Rig::new(POLICY, [old]).await;
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.2"]);
}

#[tokio::test]
async fn a_reply_to_another_query_is_ignored() {
    let upstream: Script = Arc::new(|mut reply, _| {
        let mut wrong = [(); 3]
            .map(|()| reply.clone().add_answer(record("ok.example", "198.51.100.66")).clone());
        wrong[0].metadata.id ^= 1;
        wrong[1].queries[0].name = wire_name("other.example");
        wrong[2].queries.clear();
        reply.add_answer(record("ok.example", "198.51.100.2"));
        wrong.into_iter().chain([reply]).collect()
    });
    let rig = Rig::new(POLICY, [upstream]).await;
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.2"]);
    assert!(rig.names_at("198.51.100.66").is_empty());
}

#[tokio::test]
async fn a_long_answer_comes_by_tcp_and_is_truncated_to_fit() {
    let upstream: Script = Arc::new(|mut reply, over_tcp| {
        reply.metadata.truncation = !over_tcp;
        reply.add_answers(
            (0..if over_tcp { 60 } else { 1 })
                .map(|n| record("ok.example", &format!("198.51.100.{n}"))),
        );
        vec![reply]
    });
    let rig = Rig::new(POLICY, [upstream]).await;
    let mut query = query("ok.example", RecordType::A);
    assert!(rig.send(&query).await.metadata.truncation);
    assert_eq!(rig.pipeline(&[query.clone()]).await[0].answers.len(), 60);
    for (size, answers) in [(600, 0), (1232, 60)] {
        query.edns.insert(Edns::new()).set_max_payload(size);
        let reply = rig.send(&query).await;
        assert_eq!(
            (reply.metadata.truncation, reply.answers.len(), reply.edns.is_some()),
            (answers == 0, answers, true)
        );
    }
}

#[tokio::test]
async fn a_long_pipeline_is_answered_whole_and_equal_questions_share_a_lookup() {
    let rig = Rig::new(POLICY, [good()]).await;
    assert_eq!(rig.pipeline(&vec![query("ok.example", RecordType::A); 50]).await.len(), 50);
    assert_eq!(rig.upstream_queries(), 1);
    let queries: Vec<_> =
        (0..500).map(|n| query(&format!("n{n}.wild.example"), RecordType::A)).collect();
    let replies = rig.pipeline(&queries).await;
    assert!(queries.iter().all(|query| replies.iter().any(|reply| (
        reply.metadata.id,
        &reply.queries
    ) == (
        query.metadata.id,
        &query.queries
    ))));
}

#[tokio::test]
async fn only_plain_queries_of_the_internet_class_are_served() {
    let rig = Rig::new(POLICY, [good()]).await;
    type Edit = fn(&mut Message);
    let edits: [(Edit, u16); 5] = [
        (|query| query.metadata.op_code = OpCode::Update, ResponseCode::NotImp.into()),
        (|query| query.queries[0].query_class = DNSClass::CH, ResponseCode::NotImp.into()),
        (|query| query.queries[0].query_type = RecordType::AXFR, ResponseCode::NotImp.into()),
        (|query| query.queries.push(query.queries[0].clone()), ResponseCode::FormErr.into()),
        (|query| _ = query.edns.insert(Edns::new()).set_version(1), ResponseCode::BADVERS.into()),
    ];
    for (edit, code) in edits {
        let mut query = query("ok.example", RecordType::A);
        edit(&mut query);
        assert_eq!(u16::from(rig.send(&query).await.metadata.response_code), code);
    }
    assert_eq!(rig.upstream_queries(), 0);
}

#[tokio::test]
async fn one_lookup_too_many_is_refused_at_once() {
    let rig = Rig::new(POLICY, [good()]).await;
    let packet = query("a.wild.example", RecordType::A).to_vec().unwrap();
    let begin = |_| {
        rig.resolver
            .begin(&packet, Transport::Udp, client(&rig), Duration::ZERO, &mut Vec::new())
            .unwrap()
    };
    let waiting: Vec<_> = (0..MAX_WAITING).map(begin).collect();
    assert_eq!(
        rig.ask("ok.example", RecordType::A).await.metadata.response_code,
        ResponseCode::ServFail
    );
    assert_eq!(rig.denials(), [("ok.example".to_owned(), Reason::Overloaded)]);
    drop(waiting);
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.2"]);
}

#[tokio::test]
async fn a_lookup_that_waits_meets_the_new_policy() {
    let rig = Rig::new(POLICY, [good()]).await;
    let packet = query("ok.example", RecordType::TXT).to_vec().unwrap();
    let waiting =
        rig.resolver.begin(&packet, Transport::Udp, client(&rig), Duration::ZERO, &mut Vec::new());
    rig.set_policy("");
    let reply = Message::from_vec(&rig.resolver.finish(waiting.unwrap()).await).unwrap();
    assert_eq!(reply.metadata.response_code, ResponseCode::NXDomain);
}

#[tokio::test]
async fn new_servers_are_asked_afresh() {
    let rig = Rig::new(POLICY, [good()]).await;
    let other = Rig::new(POLICY, [always(vec![record("ok.example", "198.51.100.3")])]).await;
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.2"]);
    rig.resolver.configure(&Config { servers: vec![other.address], ..Config::parse("", |_| None) });
    assert_eq!(data(&rig.ask("ok.example", RecordType::A).await), ["198.51.100.3"]);
}

#[tokio::test]
async fn dropping_the_tasks_ends_connections_and_frees_the_resolver() {
    let mut rig = Rig::new(POLICY, [good()]).await;
    let mut idle = TcpStream::connect(rig.address).await.unwrap();
    rig.pipeline(&[query("ok.example", RecordType::A)]).await;
    rig.tasks.shutdown().await;
    assert_eq!(idle.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(Arc::strong_count(&rig.resolver), 1);
}

fn mangle(packet: &[u8], random: &mut TestRng) -> Vec<u8> {
    let mut packet = packet.to_vec();
    for _ in 0..=random.next_u32() % 3 {
        let at = random.next_u32() as usize % (packet.len() + 1);
        let byte = [0, 1, b'.', 63, 64, 0xc0, 0xff, random.next_u32() as u8]
            [random.next_u32() as usize % 8];
        match random.next_u32() % 8 {
            0 => packet.truncate(at),
            1 => drop(packet.splice(at..at, [byte; 300])),
            _ if at < packet.len() => packet[at] = byte,
            _ => packet.push(byte),
        }
    }
    packet
}

#[tokio::test]
async fn a_mangled_query_gets_a_sound_reply_or_none_and_leaks_nothing() {
    let rig = Rig::new("network.allow = ['ok.example']", [good()]).await;
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]);
    let mut sound = query("ok.example", RecordType::A);
    sound.set_edns(Edns::new());
    let (sound, mut replies) = (sound.to_vec().unwrap(), 0);
    for _ in 0..10_000 {
        let (packet, mut reply) = (mangle(&sound, &mut random), Vec::new());
        if let Some(waiting) =
            rig.resolver.begin(&packet, Transport::Udp, client(&rig), Duration::ZERO, &mut reply)
        {
            reply = rig.resolver.finish(waiting).await;
        }
        if !reply.is_empty() {
            Message::from_vec(&reply)
                .unwrap_or_else(|error| panic!("{error} in the reply to {packet:?}"));
            assert_eq!(reply[..2], packet[..2]);
            replies += 1;
        }
    }
    assert!(replies > 5000);
    assert!(rig.seen.lock().iter().all(|seen| seen.queries[0].name.to_ascii() == "ok.example."));
}

#[test]
fn a_mangled_upstream_reply_is_dropped_or_passed_on_sound() {
    let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]);
    let query = query("ok.example", RecordType::A);
    let request = Request::read(&query.to_vec().unwrap(), Transport::Tcp, &mut Vec::new()).unwrap();
    let mut sound = query.clone().into_response();
    sound
        .add_answers([record("ok.example", "cdn.example"), record("cdn.example", "198.51.100.2")])
        .add_authority(soa(5));
    let (sound, mut passed) = (sound.to_vec().unwrap(), 0);
    for _ in 0..10_000 {
        let Ok(reply) = Message::from_vec(&mangle(&sound, &mut random)) else {
            continue;
        };
        let Some(answer) = Answer::distil(query.queries[0].clone(), reply, Duration::ZERO) else {
            continue;
        };
        let mut out = Vec::new();
        request.reply(&answer, 9, &mut out);
        let reply = Message::from_vec(&out).unwrap();
        assert!(reply.all_sections().all(|record| record.ttl == 9));
        let told: Vec<_> =
            reply.answers.iter().filter_map(|record| Some(record.data.ip_addr()?.into())).collect();
        assert_eq!(*answer.addresses, *told);
        passed += 1;
    }
    assert!(passed > 500);
}
