//! Fuzz targets for rules, policy files and the paths of requests.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use url::Url;

use super::edit::with_entry;
use super::rule::{Effect, Place, Rule};
use super::{Destination, Grant, HttpRequest, Name, Policy, Preset, Reason, printable};
use crate::fuzz::{Target, seeds};

pub const TARGETS: &[Target] = &[
    Target { name: "rule", check: rule, seeds: || seeds(RULES) },
    Target {
        name: "policy",
        check: policy,
        seeds: || [seeds(POLICIES), seeds(Preset::ALL.iter().map(|preset| preset.text))].concat(),
    },
    Target { name: "path", check: path, seeds: || seeds(PATHS) },
];

const RULES: [&str; 8] = [
    "Bücher.example.",
    "*.a.example:80-81",
    "https://a.example:8443/b/*/c",
    "ssh://git@a.example",
    "udp://10.0.0.0/8:*",
    "[2001:db8::/32]:443",
    "http://[::ffff:10.0.0.1]/?a#b",
    "wss://localhost:3128",
];
const POLICIES: [&str; 3] = [
    "presets = ['npm']\nmode = 'ask'\n[network] # a\nallow = [\n 'a.example', # b\n \
     { to = 'b.example/c', methods = ['GET'], private = true }\n]\ninbound = ['10.0.0.0/8']\n\
     deny = [{ to = '*.c.example', hint = \"No\\u001b\", quiet = true }]\nproxy = 'p:3128'",
    "network = { deny = [], decrypt_all = true }\nenvironment.A = 'b'\n\
     [filesystem]\ndeny_read = ['~/{a,b}/**', '$HOME/[c]']\nsockets = ['unix:///run/*.sock']",
    "network.deny = []\n[commands]\nallow = ['ls *']\ndeny = [{ command = 'rm *', hint = 'No' }]\n\
     unsandboxed = ['docker *']\n[reviewer]\ncommand = '~/a ./b'\ntimeout = '1m'\ntools = ['*']",
];
const PATHS: [&str; 5] =
    ["/pub/a?b", "/pub/%2e%2E/secret", "/pub/..;/secret", "/Secret./@a%2Fb", "/a/../%2573ecret\\#"];

/// Asserts that a terminal would act on nothing in the text but its line ends.
#[track_caller]
pub fn assert_harmless(text: &str) {
    text.split('\n').for_each(|line| assert_eq!(printable(line), line));
}

fn rule(bytes: &[u8]) {
    let Ok(text) = str::from_utf8(bytes) else { return };
    let meaning = |text: &str| {
        let rule = Rule::parse(text, Effect::Allow, Place::default()).unwrap();
        format!("{:?}", (&rule.hosts, rule.spans(), &rule.http))
    };
    match Grant::new(text) {
        Ok(grant) => {
            assert_eq!(Grant::new(&grant.rule).unwrap(), grant);
            assert_eq!(meaning(&grant.rule), meaning(text));
        }
        Err(error) => assert_harmless(&error.to_string()),
    }

    let Ok(to) = Destination::parse(text) else { return };
    if let Ok(url) = Url::parse(text.trim())
        && text.trim()[url.scheme().len()..].starts_with("://")
        && let ("http" | "https" | "ws" | "wss", Some(host)) = (url.scheme(), url.host_str())
    {
        assert_eq!(Destination::parse(host).unwrap().host, to.host);
        assert_eq!(url.port_or_known_default(), Some(to.port));
    }
    if !to.is_dns() {
        let verdict = |lists: String| to.decide(&Policy::from_text(&lists).unwrap().network);
        let allow = format!("network.allow = ['{}']\n", to.rule());
        let denied = verdict(format!("{allow}network.deny = ['{}']", to.host));
        assert_eq!(denied.unwrap_err().reason, Reason::DeniedByRule);
        // A rule that looks like a proxy's opens only a proxy.
        assert!(verdict(allow).is_ok() || matches!(to.port, 3128 | 8080));
    }
}

fn policy(bytes: &[u8]) {
    let Ok(text) = super::decode(bytes, "-") else { return };
    let policy = match Policy::from_text(text) {
        Ok(policy) => policy,
        Err(error) => return assert_harmless(&error.to_string()),
    };
    policy.warnings.iter().for_each(|warning| assert_harmless(&warning.to_string()));
    let rules = |policy: &Policy| -> Vec<_> {
        let rules = policy.network.own.rules.iter().filter(|rule| &*rule.text != "new.example");
        rules.map(|rule| (rule.effect, rule.text.clone())).collect()
    };
    let assert_same = |other: &Policy| {
        assert_eq!(rules(other), rules(&policy));
        assert_eq!((other.mode, &other.filesystem), (policy.mode, &policy.filesystem));
    };
    if !text.contains('\r') {
        assert_same(&Policy::from_text(&text.replace('\n', "\r\n")).unwrap());
    }
    let amended = Policy::from_text(&with_entry(text, "'new.example'").unwrap()).unwrap();
    assert_same(&amended);
    assert!(amended.network.own.rules.iter().any(|rule| &*rule.text == "new.example"));
}

/// What passes must stay under an allowed path, and off a denied one, however a server reads it.
fn path(bytes: &[u8]) {
    static POLICY: LazyLock<Policy> = LazyLock::new(|| {
        let text =
            "network = { allow = ['a.example/pub', 'b.example'], deny = ['b.example/secret'] }";
        Policy::from_text(text).unwrap()
    });
    let Ok(uri) = hyper::http::uri::PathAndQuery::try_from(bytes) else { return };
    let passes = |name: &str| {
        let request = HttpRequest {
            name: &Name::parse(name).unwrap(),
            port: 443,
            tls: true,
            private: false,
            method: "GET",
            target: uri.as_str(),
            websocket: false,
            disguise: None,
        };
        let verdict = POLICY.network.decide_request(&request);
        verdict.inspect_err(|refusal| assert_harmless(&refusal.message)).is_ok()
    };
    let (is_public, is_no_secret) = (passes("a.example"), passes("b.example"));
    let decode = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    for path in [uri.path().to_owned(), decode(uri.path()), decode(&decode(uri.path()))] {
        let without_parameters = path.split('/').filter_map(|segment| segment.split(';').next());
        let without_parameters = Vec::from_iter(without_parameters).join("/");
        for path in [path.replace("//", "/"), without_parameters, path] {
            let Ok(url) =
                Url::parse(&format!("https://a.example/{}", path.trim_start_matches('/')))
            else {
                continue;
            };
            let top = decode(url.path().split('/').nth(1).unwrap());
            assert!(!is_public || top == "pub", "{url}");
            assert!(!is_no_secret || !top.eq_ignore_ascii_case("secret"), "{url}");
        }
    }
}
