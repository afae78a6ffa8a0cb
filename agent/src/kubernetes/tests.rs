use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::anyhow;
use kube::api::{ObjectList, WatchEvent};
use serde_json::{Value, json};

use super::arrivals::Attendance;
use super::controller::{judge, speaks_for};
use super::install::Directories;
use super::linger::{LINGER, Lingering};
use super::object::MIRROR;
use super::plugin::Arrival;
use super::pod::{GUARDED, HARMLESS, Pod, PodExt};
use super::policies::{EgressPolicy, Policies, Selection, merge};
use super::reports::Herald;
use super::resolver::ClusterDns;
use super::{Installation, cgroups};
use crate::events::Event;
use crate::policy::{Mode, Name, Policy};

fn policy(name: &str, generation: i64, mut spec: Value) -> EgressPolicy {
    if spec.get("podSelector").is_none() {
        spec["podSelector"] = json!({ "matchLabels": { "app": "agent" } });
    }
    let metadata = json!({ "name": name, "namespace": "ns", "uid": format!("{name}-id"), "generation": generation });
    serde_json::from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
}

fn allowing(name: &str, generation: i64, rule: &str) -> EgressPolicy {
    policy(name, generation, json!({ "network": { "allow": [rule] } }))
}

fn pod(app: &str, spec: Value, status: Value) -> Pod {
    let metadata = json!({ "name": "p", "namespace": "ns", "uid": "1", "labels": { "app": app } });
    serde_json::from_value(json!({ "metadata": metadata, "spec": spec, "status": status })).unwrap()
}

fn agent() -> Pod {
    pod("agent", json!({}), json!({}))
}

fn read(objects: &[EgressPolicy]) -> Policies {
    Policies::default().succeeded_by(objects)
}

fn in_force(policies: &Policies) -> Policy {
    let Selection { chosen, invalid: None } = policies.select(&agent()) else {
        panic!("it is held")
    };
    assert!(!chosen.is_empty());
    Policy::compile(&merge(&chosen, &[], "cluster.local")).unwrap()
}

fn resolves(policy: &Policy, name: &str) -> bool {
    policy.network.lookup(&Name::parse(name).unwrap()).is_ok()
}

#[test]
fn policies_add_up_and_deny_and_enforce_win() {
    let audit = json!({ "mode": "audit", "network": { "allow": ["*.example.com", "*.cluster.local"], "deny": null } });
    let deny = json!({ "presets": ["npm"], "network": { "deny": [{ "to": "no.example.com", "hint": "a \"b\"\n'c'" }] } });
    assert_eq!(in_force(&read(&[policy("a", 1, audit.clone())])).mode, Mode::Audit);
    let both = in_force(&read(&[policy("a", 1, audit), policy("b", 1, deny)]));
    assert_eq!(both.mode, Mode::Enforce);
    for (name, allowed) in [
        ("ok.example.com", true),
        ("registry.npmjs.org", true),
        ("db.ns.svc.cluster.local", true),
        ("no.example.com", false),
        ("192-0-2-1.ns.pod.cluster.local", false),
    ] {
        assert_eq!(resolves(&both, name), allowed, "{name}");
    }
}

#[test]
fn a_policy_selects_by_namespace_and_labels() {
    let term =
        json!({ "matchExpressions": [{ "key": "app", "operator": "NotIn", "values": ["db"] }] });
    let policies = read(&[policy("a", 1, json!({ "podSelector": term }))]);
    assert!(!resolves(&in_force(&policies), "example.com"));
    let mut elsewhere = agent();
    elsewhere.metadata.namespace = Some("other".into());
    for pod in [pod("db", json!({}), json!({})), elsewhere] {
        assert!(policies.select(&pod).is_none());
    }
}

#[test]
fn what_cannot_be_enforced_is_an_error_and_holds_the_pods() {
    for (spec, error) in [
        (json!({ "network": { "alow": [] } }), "unknown key \"alow\""),
        (json!({ "network": { "allow": "a.example" } }), "expected a list"),
        (json!({ "network": { "allow": [null] } }), "allow has an empty entry"),
        (json!({ "network": { "allow = []\ndeny": [] } }), "unknown key"),
        (json!({ "network": { "inbound": ["10.0.0.0/8"] } }), "Use a NetworkPolicy"),
        (json!({ "filesystem": {} }), "unknown key \"filesystem\" in spec"),
        (json!({ "mode": "ask" }), "nobody to ask"),
        (json!({ "podSelector": { "app": "db" } }), "unknown key \"app\" in podSelector"),
    ] {
        let policies = read(&[allowing("fine", 1, "a.example"), policy("bad", 1, spec)]);
        let (found, _) = policies.of("ns")[0].bad.as_ref().expect(error);
        assert!(found.contains(error), "{found}");
        let Selection { chosen, invalid } = policies.select(&agent());
        assert_eq!((&*chosen[0].0.name, &*invalid.expect(error).name), ("fine", "bad"));
    }
}

#[test]
fn an_invalid_edit_leaves_the_last_good_version() {
    let (good, mut bad) = (allowing("a", 1, "a.example"), allowing("a", 2, "htps://b.example"));
    let saved = json!(read(std::slice::from_ref(&good)));
    let restarted: Policies = serde_json::from_value(saved).unwrap();
    assert!(resolves(&in_force(&restarted.succeeded_by([&bad])), "a.example"));

    let mut namesake = bad.clone();
    namesake.metadata.uid = Some("another".into());
    assert!(restarted.succeeded_by([&namesake]).select(&agent()).invalid.is_some());

    let typo = restarted.succeeded_by([&policy("a", 2, json!({ "podSelector": { "app": "x" } }))]);
    assert!(resolves(&in_force(&typo), "a.example"));
    assert!(typo.select(&pod("db", json!({}), json!({}))).is_none());

    bad.status = Some(json!({ "lastValid": { "generation": 1, "spec": good.spec } }));
    assert!(resolves(&in_force(&read(&[bad])), "a.example"), "on a new node");
}

#[test]
fn a_stored_verdict_is_judged_again() {
    let stored = |good: Value, bad: Value| {
        let entry =
            json!({ "name": "a", "uid": "a-id", "generation": 1, "good": good, "bad": bad });
        serde_json::from_value::<Policies>(json!({ "ns": [entry] })).unwrap()
    };
    let refused = stored(Value::Null, json!(["unknown key \"allow\"", {}]));
    let upgraded = refused.succeeded_by([&allowing("a", 1, "a.example")]);
    assert!(resolves(&in_force(&upgraded), "a.example") && upgraded.of("ns")[0].bad.is_none());

    let later = policy("a", 1, json!({ "network": { "new_key": true } }));
    let good = json!({ "generation": 1, "spec": later.spec, "selector": {}, "is_audit": false, "text": "" });
    let rolled_back = stored(good, Value::Null).succeeded_by([&later]);
    assert!(rolled_back.select(&agent()).invalid.is_some());
}

/// What a pod that had `before` is held to, as `after` is found at once and then half-way through,
/// and at the end of, the time that a policy lingers.
fn after_a_change(before: &[EgressPolicy], after: &[EgressPolicy], pod: &Pod) -> [Policy; 3] {
    let mut sources = merge(&read(before).select(pod).chosen, &[], "cluster.local");
    let (policies, mut lingering, start) = (read(after), Lingering::default(), Instant::now());
    let selection = policies.select(pod);
    [start, start + LINGER / 2, start + LINGER].map(|now| {
        let former = lingering.parts(&sources, pod, &selection, now);
        sources = merge(&selection.chosen, &former, "cluster.local");
        Policy::compile(&sources).unwrap()
    })
}

#[test]
fn a_deleted_policy_lingers_beside_another() {
    let mut ending = agent();
    ending.metadata.deletion_timestamp =
        serde_json::from_value(json!("2027-01-01T00:00:00Z")).unwrap();
    let deny = json!([{ "to": "no.example.com", "hint": "No." }, "never.example.com"]);
    let own = json!({ "presets": ["npm"], "network": { "allow": ["own.example"], "deny": deny } });
    let own = policy("own", 1, own);
    let (audit, wide) =
        (policy("all", 1, json!({ "mode": "audit" })), allowing("all", 1, "*.example.com"));

    for (pod, holds) in [(&agent(), [true, true, false]), (&ending, [true; 3])] {
        let beside = |other: &EgressPolicy| {
            after_a_change(&[own.clone(), other.clone()], std::slice::from_ref(other), pod)
        };
        let alone = after_a_change(std::slice::from_ref(&own), &[], pod);
        assert_eq!(alone.map(|policy| resolves(&policy, "own.example")), holds);
        let is_whole =
            |policy: Policy| policy.mode == Mode::Enforce && resolves(&policy, "own.example");
        assert_eq!(beside(&audit).map(is_whole), holds);
        for (policy, holds) in beside(&wide).iter().zip(holds) {
            assert_eq!(resolves(policy, "no.example.com"), !holds);
            assert!(resolves(policy, "ok.example.com"));
            assert!(!resolves(policy, "own.example") && !resolves(policy, "registry.npmjs.org"));
        }
    }
    let edited = policy("own", 2, json!({ "mode": "audit" }));
    assert_eq!(after_a_change(&[own], &[edited], &agent())[0].mode, Mode::Audit);
}

#[test]
fn no_object_makes_a_list_unreadable() {
    let deep = format!("{}1{}", r#"{"a":["#.repeat(4000), "]}".repeat(4000));
    let object = |name: &str, network: &str| {
        let managed = format!(r#"[{{"time":"9999-12-31T23:59:59Z","fieldsV1":{deep}}}]"#);
        format!(
            r#"{{"metadata":{{"name":"{name}","namespace":"ns","managedFields":{managed}}},
            "spec":{{"podSelector":{{}},"network":{network}}},"status":{deep}}}"#
        )
    };
    let bad = object("bad", &format!(r#"{{"allow":[{deep}]}}"#));
    let list = format!(r#"{{"items":[{bad},{}]}}"#, object("fine", "{}"));
    let event = format!(r#"{{"type":"ADDED","object":{bad}}}"#);

    let policies = read(&serde_json::from_str::<ObjectList<EgressPolicy>>(&list).unwrap().items);
    let Selection { chosen, invalid } = policies.select(&agent());
    assert_eq!((&*chosen[0].0.name, &*invalid.unwrap().name), ("fine", "bad"));
    assert_eq!(serde_json::from_str::<ObjectList<Pod>>(&list).unwrap().items.len(), 2);
    serde_json::from_str::<WatchEvent<EgressPolicy>>(&event).unwrap();
    serde_json::from_str::<WatchEvent<Pod>>(&event).unwrap();
}

#[test]
fn an_engine_that_is_older_than_its_node_opens_it_only_after_a_while() {
    let at = |second| k8s_openapi::jiff::Timestamp::from_second(second).unwrap();
    let made =
        |second| json!({ "metadata": { "creationTimestamp": at(second).to_string() }, "spec": {} });
    let node = serde_json::from_value(made(100)).unwrap();
    let opens =
        |engine, now| speaks_for(&serde_json::from_value(made(engine)).unwrap(), &node, at(now));
    assert_eq!([opens(100, 101), opens(0, 101), opens(0, 131)], [true, false, true]);
}

#[test]
fn only_our_own_namespace_is_exempt_without_being_named() {
    let installation =
        Installation { namespace: "wall".into(), exempt: vec!["ci".into()], ..Default::default() };
    assert_eq!(
        ["wall", "ci", "kube-system"].map(|name| installation.exempts(name)),
        [true, true, false]
    );
}

#[test]
fn a_policy_is_enforced_once_each_started_pod_says_so() {
    let policies = read(&[allowing("a", 2, "a.example")]);
    let reason = |status: Value| {
        judge(&policies.of("ns")[0], &[&pod("agent", json!({}), status)], false)[1].reason.clone()
    };
    let saying = |status, reason, message| json!({ "podIP": "10.0.0.1", "conditions": [{ "type": GUARDED, "status": status, "reason": reason, "message": message }] });
    assert_eq!(reason(json!({})), "Enforced");
    assert_eq!(reason(json!({ "podIP": "10.0.0.1" })), "Pending");
    assert_eq!(reason(saying("True", "Guarded", "Guarded by a (a, generation 1)")), "Pending");
    assert_eq!(reason(saying("True", "Guarded", "Guarded by a (a, generation 2)")), "Enforced");
    assert_eq!(reason(saying("False", "Bypassable", "")), "Bypassable");
    assert_eq!(judge(&policies.of("ns")[0], &[], true)[1].reason, "Exempt");
}

#[test]
fn each_way_round_the_filter_is_found() {
    let installation = Installation { runtime_classes: vec!["gpu".into()], ..Default::default() };
    let found = |spec| pod("agent", spec, json!({})).loopholes(&installation).join("; ");
    let with = |capabilities: Value| json!([{ "name": "c", "securityContext": { "capabilities": capabilities } }]);
    let safe = with(json!({ "drop": ["all"], "add": ["CHOWN"] }));
    assert_eq!(
        found(
            json!({ "containers": safe, "runtimeClassName": "gpu", "volumes": [{ "name": "v" }] })
        ),
        ""
    );
    for (spec, text) in [
        (json!({ "hostNetwork": true }), "hostNetwork"),
        (json!({ "hostPID": true }), "hostPID"),
        (json!({ "runtimeClassName": "gvisor" }), "RuntimeClass gvisor"),
        (json!({ "volumes": [{ "name": "v", "hostPath": { "path": "/run" } }] }), "hostPath"),
        (json!({ "initContainers": [{ "name": "c" }] }), "has NET_RAW"),
        (json!({ "containers": with(json!({ "drop": ["CAP_NET_RAW"] })) }), "has NET_RAW"),
        (
            json!({ "ephemeralContainers": with(json!({ "drop": ["ALL"], "add": ["cap_bpf"] })) }),
            "adds BPF",
        ),
        (
            json!({ "containers": with(json!({ "add": ["DAC_READ_SEARCH"] })) }),
            "adds DAC_READ_SEARCH",
        ),
        (json!({ "containers": [{ "securityContext": { "privileged": true } }] }), "privileged"),
    ] {
        assert!(found(spec).contains(text), "{text}");
    }
}

#[test]
fn the_admission_policy_refuses_the_same_capabilities() {
    let path = "/../deploy/helm/egresswall/templates/admission.yaml";
    let chart = fs::read_to_string(env!("CARGO_MANIFEST_DIR").to_owned() + path).unwrap();
    assert!(chart.contains(&format!("({HARMLESS})$")));
}

#[test]
fn no_pod_can_claim_anothers_id() {
    for (claim, id) in [("0a1b", "0a1b"), ("0a1b-2c3d", "1"), ("0a1b_2c3d", "1")] {
        let mut pod = agent();
        pod.metadata.annotations = Some([(MIRROR.to_owned(), claim.to_owned())].into());
        assert_eq!(pod.id(), id);
    }
}

#[test]
fn a_pod_that_starts_without_the_plugin_is_noticed() {
    let (new, started) = (agent(), pod("agent", json!({}), json!({ "podIP": "10.0.0.1" })));
    let since = Instant::now();
    let later = since + 2 * Attendance::SETTLING;
    let is_noticed = |first_seen, arrives: bool| {
        let mut attendance = Attendance::default();
        if arrives {
            attendance.note("1", first_seen);
            attendance.check(&[], since, first_seen).unwrap();
        }
        attendance.check(&[&new], since, first_seen).unwrap();
        let is_noticed = attendance.check(&[&started], since, later).is_err();
        attendance.note("2", later);
        attendance.check(&[&started], since, later).unwrap();
        is_noticed
    };
    assert!(is_noticed(later, false));
    assert!(!is_noticed(later, true));
    assert!(!is_noticed(since, false));
}

#[test]
fn with_no_engine_only_an_unselected_pod_starts() {
    let arguments = "IgnoreUnknown=1;K8S_POD_NAMESPACE=ns;K8S_POD_NAME=p;K8S_POD_UID=1";
    let arrival = Arrival::parse(arguments, "/n".into()).unwrap().unwrap();
    let objects = vec![allowing("a", 1, "a.example")];
    let (none, known) = (Policies::default(), read(&objects));
    let starts = |known, now| arrival.check_unselected(known, &["2".into()].into(), now).is_ok();
    assert!(starts(&known, Ok((Vec::new(), None))));
    assert!(starts(&known, Ok((objects.clone(), Some(pod("db", json!({}), json!({})))))));
    assert!(!starts(&none, Ok((objects.clone(), Some(agent())))));
    assert!(!starts(&none, Ok((objects, None))));
    assert!(!starts(&none, Err(anyhow!("outage"))));
    arrival.check_unselected(&known, &["1".into()].into(), Err(anyhow!("outage"))).unwrap();

    assert_eq!(Arrival::parse("", "/n".into()).unwrap(), None);
    assert!(Arrival::parse("K8S_POD_NAMESPACE=ns;K8S_POD_NAME=p", "/n".into()).is_err());
}

#[test]
fn our_configuration_follows_the_networks_and_leaves_it_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    let directories = Directories { cni_bin: path("bin"), cni_config: path("") };
    let chain = |name: &str, text: &str| {
        fs::write(path(name), text).unwrap();
        let chained =
            directories.chain(&Installation::default()).map_err(|error| format!("{error:#}"));
        assert_eq!(fs::read_to_string(path(name)).unwrap(), text);
        chained
    };
    let plugins = || {
        let ours: Value =
            serde_json::from_slice(&fs::read(path("00-egresswall.conflist")).unwrap()).unwrap();
        Value::from_iter(
            ours["plugins"].as_array().unwrap().iter().map(|plugin| plugin["type"].clone()),
        )
    };
    assert!(chain("notes.txt", "").unwrap_err().contains("no network configuration"));
    let ptp = r#"{"cniVersion": "0.3.1", "name": "a", "type": "ptp"}"#;
    assert!(chain("20-a.conf", ptp).unwrap_err().contains("cni.binDirectory"));
    for plugin in ["bin/ptp", "bin/bridge"] {
        fs::create_dir_all(path(plugin)).unwrap();
    }
    chain("20-a.conf", ptp).unwrap();
    assert_eq!(plugins(), json!(["ptp", "egresswall"]));
    chain("10-b.conflist", r#"{"cniVersion": "1.0.0", "name": "b", "plugins": [{"type": "bridge"}, {"type": "portmap"}]}"#).unwrap();
    assert_eq!(plugins(), json!(["bridge", "portmap", "egresswall"]));
    chain("10-b.conflist", r#"{"cniVersion": "1.0.0", "na"#).unwrap_err();
    assert_eq!(plugins(), json!(["bridge", "portmap", "egresswall"]));
    assert!(chain("00-a.conf", "{}").unwrap_err().contains("later name"));
    directories.unchain().unwrap();
    assert_eq!(fs::read_dir(path("")).unwrap().count(), 5);
}

#[test]
fn a_pods_cgroup_is_found_under_either_driver() {
    for (root, path) in [
        ("/", "kubepods/poda-1"),
        ("/", "kubepods/burstable/poda-1"),
        ("/", "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-poda_1.slice"),
        ("/kubelet", "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-poda_1.slice"),
    ] {
        let tree = tempfile::tempdir().unwrap();
        fs::create_dir_all(tree.path().join(path)).unwrap();
        assert_eq!(cgroups::find(tree.path(), root, "a-1"), Some(tree.path().join(path)));
        assert_eq!(cgroups::find(tree.path(), root, "a-1/.."), None);
        assert_eq!(cgroups::id_of(Path::new(path)).as_deref(), Some("a-1"));
    }
}

#[test]
fn a_pod_gets_the_clusters_resolver_and_its_own_namespace() {
    let own =
        "search wall.svc.k8s.test svc.k8s.test k8s.test\nnameserver 10.96.0.10\noptions ndots:5\n";
    assert_eq!(
        ClusterDns::parse(own, "wall").unwrap().files("ns")[0],
        "nameserver 10.96.0.10\nsearch ns.svc.k8s.test svc.k8s.test k8s.test\noptions ndots:5\n"
    );
    assert!(ClusterDns::parse("nameserver 192.0.2.1\nsearch corp.test\n", "wall").is_err());
}

#[test]
fn a_pod_gets_ten_different_events_in_ten_minutes() {
    let mut herald = Herald::new(jiff::Timestamp::UNIX_EPOCH);
    let mut told = |minute: i64, age: i64, names: std::ops::Range<u32>| {
        let at = |second| jiff::Timestamp::from_second(second).unwrap();
        for name in names {
            let denial = Event {
                time: at(minute * 60 - age),
                ..Event::allowed(None).message(name.to_string())
            };
            herald.hear(&denial, at(minute * 60));
        }
        herald.take().len()
    };
    assert_eq!(
        [
            told(0, 60, 0..4),
            told(0, 0, 0..4),
            told(1, 0, 0..4),
            told(2, 30, 0..99),
            told(10, 0, 0..99)
        ],
        [0, 4, 0, 6, 4]
    );
}
