//! State that a released daemon has written must open in every later one.

use std::path::Path;

use serde::de::DeserializeOwned;

use super::saved::Saved;
use crate::engine::{self, Origin, Record};
use crate::policy::{Name, Policy, Sources};

fn stored<T: DeserializeOwned>(name: &str) -> T {
    engine::restore(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)).unwrap()
}

fn allows_its_name(sources: &Sources) -> bool {
    let network = Policy::compile(sources).unwrap().network;
    network.lookup(&Name::from_ascii(b"a.example").unwrap()).is_ok()
}

#[test]
fn version_1_opens() {
    let saved: Saved = stored("daemon-v1.json");
    assert!(allows_its_name(&saved.loaded.host_policy.unwrap()));

    let run: Record = stored("run-v1.json");
    assert!(matches!(run.origin, Origin::Run { pid: 2846, outer: None }));
    assert!(run.owner == 1000 && allows_its_name(&run.sources));

    let attached: Record = stored("attached-v1.json");
    assert!(matches!(attached.origin, Origin::Attached(place) if place.cgroup_id == 106_311));
    assert!(allows_its_name(&attached.sources));
}
