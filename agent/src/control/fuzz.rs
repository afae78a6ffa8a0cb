//! The fuzz target for what any user or sandbox can send to the engine.

use serde_json::json;

use super::protocol::line;
use super::{Order, Plea, Request, Topic};
use crate::fuzz::{Target, seeds};
use crate::policy::fuzz::assert_harmless;
use crate::policy::{Grant, Policy, Sources};

pub const TARGETS: &[Target] = &[Target { name: "control", check: request, seeds: requests }];

fn requests() -> Vec<Vec<u8>> {
    let grant = Grant::new("a.example").unwrap();
    let text = "network.deny = ['b']\nfilesystem.sockets = ['~/a']";
    let sources = Sources::from_text("p", text, "/h".as_ref(), "/p".as_ref());
    let note = crate::events::Event::allowed(None).host("a").port(1);
    let requests = [
        json!({"start": {"name": "a", "sources": sources.with_grants([grant.clone()]), "unix_guard": true}}),
        json!({"plea": {"ask": {"topic": {"kind": "network", "rule": "a:1"}, "purpose": "b"}}}),
        json!({"plea": {"note": note}}),
        json!({"order": {"grant": {"sandbox": 1, "grant": grant}}}),
        json!({"attach": {"name": "a", "policy": "/p", "target": {"unit": "b"}}}),
    ];
    seeds(
        requests.map(|request| line(&serde_json::from_value::<Request>(request).unwrap()).unwrap()),
    )
}

fn request(bytes: &[u8]) {
    let Ok(request) = serde_json::from_slice::<Request>(bytes) else { return };
    let written = line(&request).unwrap();
    assert_eq!(written.iter().position(|byte| *byte == b'\n'), Some(written.len() - 1));
    serde_json::from_slice::<Request>(&written).unwrap();
    let outcome = match request {
        Request::Start(start) => Policy::compile(&start.sources),
        Request::Order(Order::Grant { grant, .. }) => grant.alone(),
        Request::Plea(Plea::Ask { topic: Topic::Network { rule }, .. }) => {
            Grant::new(&rule).map(|grant| grant.alone().unwrap())
        }
        _ => return,
    };
    match outcome {
        Ok(policy) => drop(policy.network.address_table()),
        Err(error) => assert_harmless(&error.to_string()),
    }
}
