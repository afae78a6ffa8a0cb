//! Paths, methods and proxies.

use agent_common::{Access, Protocol};
use percent_encoding::percent_decode_str;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::{address, document, error, name, network, policy};
use crate::policy::{Destination, HttpRequest, Network, Policy, Provenance, Reason, Sources};

/// `request` is a method and a URL.
fn decide(network: &Network, request: &str) -> Result<(), Reason> {
    let (method, url) = request.split_once(' ').unwrap();
    let decision = Destination::parse(url).unwrap().with_method(method).decide(network);
    decision.map(drop).map_err(|refusal| refusal.reason)
}

#[track_caller]
fn check(network: &Network, allowed: &[&str], refused: &[&str]) {
    for request in allowed {
        assert_eq!(decide(network, request), Ok(()), "{request}");
    }
    for request in refused {
        assert!(decide(network, request).is_err(), "{request}");
    }
}

#[test]
fn a_path_covers_itself_and_what_is_below() {
    check(
        &network(
            &[
                "a.example/org/",
                "https://a.example/*/docs",
                "a.example:8443/é",
                "b.example/p/x%2Fy",
            ],
            &[],
        ),
        &[
            "GET a.example/org",
            "DELETE a.example/org/",
            "ODD http://a.example/org/x;y?../..",
            "GET a.example/%6frg/a...b",
            "GET a.example/v1/docs/x",
            "GET a.example:8443/%C3%A9",
            "GET a.example/org/@scope%2Fname",
            "GET b.example/p/x%2fy/z",
        ],
        &[
            "GET a.example/",
            "GET a.example/orgs",
            "GET a.example/Org",
            "GET a.example/org;x",
            "GET a.example/docs",
            "GET a.example/a/b/docs",
            "GET a.example/a%2Fb/docs",
            "GET a.example/@a%2Fb/docs",
            "GET a.example/a%3F/docs",
            "GET http://a.example/v1/docs",
            "GET a.example:8443/org",
            "GET b.example/p/x/y",
            "WEBSOCKET a.example/org",
            "GET c.example/org",
        ],
    );
}

#[test]
fn an_ambiguous_path_is_refused_only_where_paths_matter() {
    let by_path = network(&["a.example/org"], &[]);
    let by_deny = network(&["a.example"], &["a.example/secret"]);
    let by_method = network(&["{ to = 'a.example', methods = ['GET'] }"], &[]);
    for tail in [
        "..", "../x", "./x", "%2e%2E/x", ".%2e", "..;/x", "..%20/x", "..%3f", "/x", "..%2fx",
        "x\\y", "%5c", "%00", "%0a", "%252e", "%", "%u002e", "%c0%ae", "．．",
    ] {
        let request = format!("GET a.example/org/{tail}");
        assert_eq!(decide(&by_path, &request), Err(Reason::HttpNotAllowed), "{request}");
        assert_eq!(decide(&by_deny, &request), Err(Reason::HttpNotAllowed), "{request}");
        assert_eq!(decide(&by_method, &request), Ok(()), "{request}");
    }
    check(&by_path, &[], &["GET a.example/org%2fx", "GET a.example/org/x%2fy"]);
}

#[test]
fn a_deny_takes_the_widest_reading() {
    check(
        &network(&["*.example:*"], &["a.example/org/secret"]),
        &[
            "GET a.example/org",
            "GET a.example/org/secrets",
            "WEBSOCKET a.example/",
            "GET b.example/org/secret",
            "GET a.example/a%2Fb",
        ],
        &[
            "GET a.example/org/secret",
            "PUT a.example/ORG/Secret/x",
            "POST a.example/org/secret.git/git-receive-pack",
            "GET a.example/org/%73ecret",
            "GET a.example/org%2Fsecret",
            "GET a.example/org;v=1/secret.",
            "GET a.example:8443/org/secret",
            "WEBSOCKET a.example/org/secret",
            "GET a.example/org/ſecret",
        ],
    );
    check(
        &network(&["a.example"], &["{ to = '*.example', methods = ['delete', 'GET'] }"]),
        &["POST a.example/"],
        &[
            "DELETE a.example/",
            "Delete a.example/",
            "HEAD a.example/",
            "WEBSOCKET a.example/",
            "POST a.example/?_method=DELETE",
            "POST a.example/?.method=DELETE",
        ],
    );
}

#[test]
fn methods_are_exact_and_rules_add_up() {
    let rules = [
        "{ to = 'a.example', methods = [' get'] }",
        "{ to = 'a.example/api', methods = ['POST', 'WebSocket'] }",
        "wss://a.example/live",
    ];
    check(
        &network(&rules, &[]),
        &[
            "GET a.example/x",
            "HEAD a.example/api",
            "POST a.example/api/x",
            "WEBSOCKET a.example/api",
            "WEBSOCKET a.example/live",
        ],
        &[
            "POST a.example/x",
            "get a.example/",
            "OPTIONS a.example/",
            "WEBSOCKET a.example/x",
            "GET a.example/?a&%5Fmethod=PUT",
        ],
    );
    check(
        &network(&["a.example/x", "*.example"], &[]),
        &["PUT a.example/y/../z", "WEBSOCKET a.example/"],
        &[],
    );
}

#[test]
fn only_a_private_rule_reaches_a_private_server() {
    let (network, name) =
        (network(&["*.example", "{ to = 'a.example/x', private = true }"], &[]), name("a.example"));
    for (target, private, allowed) in [("/x", true, true), ("/y", true, false), ("/y", false, true)]
    {
        let request = HttpRequest {
            name: &name,
            port: 443,
            tls: true,
            private,
            method: "GET",
            target,
            websocket: false,
            disguise: None,
        };
        assert_eq!(network.decide_request(&request).is_ok(), allowed, "{target}");
    }
}

#[test]
fn a_name_with_an_http_rule_has_no_way_around_the_relay() {
    let rules =
        ["*.example:*", "tcp://a.example:443", "udp://a.example:443", "tcp://a.example:6380"];
    let network = network(&rules, &["https://a.example/x"]);
    let pin =
        |host| network.pin(&name(host), address("198.51.100.1"), Provenance::default()).unwrap();
    let (ours, neighbours) = (pin("a.example"), pin("b.example"));
    for port in [1, 22, 80, 443, 6380, 65535] {
        assert!(ours.get(Protocol::Tcp, port).has(Access::RELAY), "{port}");
        assert_eq!(ours.get(Protocol::Tcp, port).has(Access::DECRYPT), port != 6380, "{port}");
        assert!(!neighbours.get(Protocol::Tcp, port).has(Access::RELAY | Access::DECRYPT));
    }
    assert!(!ours.get(Protocol::Tcp, 443).has(Access::UNCHECKED));
    assert_eq!(ours.get(Protocol::Udp, 443), Access::RELAY);
}

#[test]
fn decrypting_everything_spares_only_unchecked_ports() {
    assert!(!network(&["a.example"], &[]).decrypts());
    let network =
        policy("[network]\ndecrypt_all = true\nallow = ['a.example', 'ssh://a.example']").network;
    let ports =
        network.pin(&name("a.example"), address("198.51.100.1"), Provenance::default()).unwrap();
    assert!(network.decrypts() && ports.get(Protocol::Tcp, 443).has(Access::DECRYPT));
    assert_eq!(ports.get(Protocol::Tcp, 22), Access::UNCHECKED);
}

#[test]
fn read_only_presets_fetch_and_never_publish() {
    check(
        &policy("presets = ['github-readonly', 'npm-readonly', 'docs', 'rubygems-readonly']")
            .network,
        &[
            "GET github.com/o/r.git/info/refs?service=git-upload-pack",
            "POST github.com/o/r.git/git-upload-pack",
            "GET api.github.com/user",
            "POST github.com/o/r.git/info/lfs/objects/batch",
            "GET registry.npmjs.org/@scope%2Fname",
            "POST registry.npmjs.org/-/npm/v1/security/advisories/bulk",
            "GET docs.python.org/3/",
        ],
        &[
            "GET github.com/o/r.git/info/refs?service=git-receive-pack",
            "POST github.com/o/r.git/git-receive-pack",
            "POST api.github.com/graphql",
            "PUT registry.npmjs.org/name",
            "POST docs.python.org/",
            "POST rubygems.org/api/v1/gems",
            "PUT github-cloud.s3.amazonaws.com/x",
        ],
    );
    assert_eq!(
        policy("presets = ['npm-readonly']").filesystem,
        policy("presets = ['npm']").filesystem
    );
}

#[test]
fn a_rule_that_cannot_hold_names_the_cause() {
    for (rule, cause) in [
        ("a.example/x?y", "has a query"),
        ("a.example/x#y", "or a fragment"),
        ("a.example/x/**", "one whole segment"),
        ("a.example/x/../y", "is ambiguous"),
        ("a.example/x b.example", "holds a space"),
        ("localhost:3000/x", "cannot have a path"),
        ("ssh://a.example/x", "Only HTTP has paths"),
        ("{ to = '10.0.0.1', methods = ['GET'] }", "cannot have methods"),
        ("{ to = 'a.example', methods = [] }", "has no method"),
        ("{ to = 'a.example', methods = 'GET' }", "in brackets"),
        ("{ to = 'a.example', methods = ['DELTE'] }", "Did you mean \"delete\""),
        ("{ to = 'a.example', methods = ['GET, POST'] }", "each on its own"),
    ] {
        let message = error(&document(&[], &[rule]));
        assert!(message.starts_with("egresswall.toml:5:") && message.contains(cause), "{message}");
    }
    for (proxy, cause) in [
        ("socks5://p:1080", "plain HTTP proxy"),
        ("*.p:3128", "plain HTTP proxy"),
        ("http://u:p@p:3128", "password"),
    ] {
        assert!(error(&format!("network.proxy = '{proxy}'")).contains(cause), "{proxy}");
    }
}

#[test]
fn rules_that_promise_too_much_are_warned_of() {
    for (text, warning) in [
        ("presets = ['github']\nnetwork.allow = ['github.com/org']", "narrows nothing"),
        ("network.allow = ['tcp://10.0.0.1:3128']", "looks like a proxy"),
        ("network.proxy = 'p:3128'\nnetwork.deny = ['10.0.0.0/8']", "that the proxy resolves"),
    ] {
        let warnings = policy(text).warnings;
        assert!(
            matches!(&warnings[..], [only] if only.at_run && only.message.contains(warning)),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_proxy_opens_as_a_proxy_and_nothing_else() {
    let declared = policy("network.proxy = 'proxy.example:3128'");
    let ports = declared
        .network
        .pin(&name("proxy.example"), address("10.0.0.1"), Provenance::default())
        .unwrap();
    assert_eq!(
        ports.ranges().collect::<Vec<_>>(),
        [(Protocol::Tcp, 3128..=3128, Access::PROXY | Access::RELAY)]
    );
    assert!(
        declared.environment.contains(&("https_proxy".into(), "http://proxy.example:3128".into()))
    );

    let mut sources = Sources::from_text("p", "", "/h".as_ref(), "/p".as_ref());
    sources.proxies = vec![
        ("$A".into(), "http://localhost:3128/".into()),
        ("$B".into(), "socks5://p:1080".into()),
    ];
    let adopted = Policy::compile(&sources).unwrap();
    let (access, rule) =
        adopted.network.decide_address(address("::1"), Protocol::Tcp, 3128).unwrap();
    assert_eq!((access, rule.origin.as_str()), (Access::PROXY | Access::RELAY, "$A"));
    assert!(
        adopted.environment.is_empty()
            && adopted.warnings[0].to_string().starts_with("$B: \"socks5://p:1080\" is not")
    );
}

/// Where a server ends up that decodes `rounds` times, and takes every liberty.
fn resolve(path: &str, rounds: usize) -> Vec<String> {
    let decoded = (0..rounds)
        .fold(path.to_owned(), |path, _| percent_decode_str(&path).decode_utf8_lossy().into());
    let mut resolved = Vec::new();
    for segment in decoded.split('?').next().unwrap().split(['/', '\\']) {
        match segment.split(';').next().unwrap().trim() {
            "" | "." => {}
            ".." => drop(resolved.pop()),
            segment => resolved.push(segment.trim_end_matches('.').to_lowercase()),
        }
    }
    resolved
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::with_cases(3000) })]

    #[test]
    fn no_server_reads_an_allowed_path_as_a_forbidden_one(
        pieces in prop::collection::vec(
            select(&["/", "/", "/", "a", "b", "B", "@", ".", "..", "%2e", "%2F", "%5c", "%25", "%", "2e", "2f", "%62", ";", "%3b", "%3f", "%20", "\\", "é"][..]),
            0..8,
        ),
    ) {
        let (name, target) = (name("a.example"), format!("/a{}", pieces.concat()));
        let request = HttpRequest { name: &name, port: 443, tls: true, private: false, method: "GET", target: &target, websocket: false, disguise: None };
        if network(&["a.example/a"], &["a.example/a/b"]).decide_request(&request).is_ok() {
            for rounds in 0..4 {
                let resolved = resolve(&target, rounds);
                prop_assert!(resolved[0] == "a" && resolved.get(1).is_none_or(|second| second != "b"), "{resolved:?}");
            }
        }
    }
}
