use super::{document, policy};

fn warnings(allow: &str, deny: &[&str]) -> Vec<String> {
    let warnings = policy(&document(&[allow], deny)).warnings;
    assert!(warnings.iter().all(|warning| !warning.at_run));
    warnings.iter().map(ToString::to_string).collect()
}

#[test]
fn risky_rules_are_named() {
    for (rule, risk) in [
        ("*", "every public name"),
        ("*.com", "shared suffix"),
        ("*.co.uk", "shared suffix"),
        ("*.github.io", "shared suffix"),
        ("https://*.vercel.app", "shared suffix"),
        ("*.workers.dev", "shared suffix"),
        ("*.s3.amazonaws.com", "shared suffix"),
        ("*.amazonaws.com", "shared suffix"),
        ("*.eu-west-1.amazonaws.com", "shared suffix"),
        ("*.googleapis.com", "shared suffix"),
        ("*.blob.core.windows.net", "shared suffix"),
        ("0.0.0.0/0:443", "very wide"),
        ("::/0", "very wide"),
        ("52.0.0.0/10", "very wide"),
        ("169.254.169.254", "metadata"),
    ] {
        let found = warnings(rule, &[]);
        assert_eq!(found.len(), 1, "{rule}");
        assert!(
            found[0].starts_with("egresswall.toml:3: ") && found[0].contains(risk),
            "{found:?}"
        );
    }
}

#[test]
fn ordinary_rules_pass() {
    for rule in
        ["*.example.com", "me.github.io", "*.me.github.io", "*.test", "10.0.0.0/8", "fd00::/8"]
    {
        assert_eq!(warnings(rule, &[]), [""; 0]);
    }
}

#[test]
fn only_a_wholly_denied_rule_is_called_dead() {
    for (allow, deny, dead) in [
        ("x.a.example", &["*.a.example"][..], true),
        ("*.x.a.example", &["*.a.example"], true),
        ("a.example", &["https://a.example", "*:80"], true),
        ("10.1.0.0/16:80", &["10.0.0.0/8"], true),
        ("a.example", &["https://a.example"], false),
        ("a.example", &["*.a.example"], false),
        ("*.a.example", &["a.example", "x.a.example"], false),
        ("10.0.0.0/8", &["10.0.0.0/9"], false),
    ] {
        let found = warnings(allow, deny);
        assert_eq!(found.iter().any(|text| text.contains("allows nothing")), dead, "{allow}");
    }
}

#[test]
fn a_socket_that_starts_programs_is_named_at_run_too() {
    for (socket, service) in [
        ("/var/run/docker.sock", Some("Docker")),
        ("unix:///var/run/docker.sock", Some("Docker")),
        ("~/.docker/desktop/docker.sock", Some("Docker")),
        ("/run/*.sock", Some("Docker")),
        ("/var/run", Some("Docker")),
        ("/run/k3s/containerd/containerd.sock", Some("containerd")),
        ("/run/user/1234/podman/podman.sock", Some("Podman")),
        ("/run/systemd/private", Some("systemd")),
        ("/run/user/1234/bus", Some("D-Bus")),
        ("/run/user/1234", Some("Docker")),
        ("/tmp/tmux-1234/default", Some("tmux")),
        ("/run/postgresql/.s.PGSQL.5432", None),
        ("/srv/business/app.sock", None),
        ("/src/docker-demo/tmp/app.sock", None),
    ] {
        let found = policy(&format!("filesystem.sockets = ['{socket}']")).warnings;
        assert_eq!(found.len(), usize::from(service.is_some()), "{socket}");
        if let Some(service) = service {
            assert!(found[0].at_run && found[0].message.contains(service), "{found:?}");
        }
    }
}

#[test]
fn denied_ports_add_up_only_where_they_adjoin() {
    let deny = ["a.example:1", "a.example:2", "*.example:3", "a.example:4-5", "a.example:7"];
    for (ports, is_shadowed) in [("1-5", true), ("2-4", true), ("1-6", false), ("4-7", false)] {
        let policy = super::policy(&super::document(&[&format!("a.example:{ports}")], &deny));
        assert_eq!(policy.warnings.len(), usize::from(is_shadowed), "{ports}");
        assert_eq!(policy.network.lookup(&super::name("a.example")).is_err(), is_shadowed);
    }
}

#[test]
fn an_http_rule_is_called_dead_only_if_all_its_requests_are_denied() {
    let only = |to, method| format!("{{ to = '{to}', methods = ['{method}'] }}");
    let (get, post) = (only("a.example/x", "GET"), only("a.example", "POST"));
    let both = "{ to = 'a.example/x/y', methods = ['GET', 'POST'] }";
    for (allow, deny, dead) in [
        ("a.example/admin/x", &["a.example/admin"][..], true),
        ("a.example/Admin", &["*.example/admin"], true),
        ("*.a.example/x/*/z", &["*.a.example/*/*"], true),
        ("a.example/x", &["https://a.example/x", "a.example:80"], true),
        (both, &[&get, &post], true),
        (both, &[&get], false),
        ("a.example/x", &[&get], false),
        ("a.example/admin", &["a.example/admin/x"], false),
        ("a.example/*/x", &["a.example/admin"], false),
        ("a.example/x", &["https://a.example/x"], false),
        ("*.a.example/x", &["b.a.example/x"], false),
        ("a.example", &["a.example/x"], false),
    ] {
        let found = warnings(allow, deny);
        let is_dead = found.iter().any(|text| text.contains("allows nothing"));
        assert_eq!(is_dead, dead, "{allow} {deny:?}");
    }
}

#[test]
fn a_long_walk_over_denied_ports_is_cut_short_and_opens_nothing() {
    let deny = (1000..1100).map(|port| format!("*.{}example:{port}", ["a.", ""][port % 2]));
    let deny: Vec<_> = deny.collect();
    let deny: Vec<_> = deny.iter().map(String::as_str).collect();
    for (ports, warns, has_agent, resolves) in [
        ("1000-1009", true, false, false),
        ("1090-1100", false, true, true),
        ("1000-1099", false, false, false),
        ("1000-1100", false, false, true),
    ] {
        let policy = policy(&document(&[&format!("ssh://h.a.example:{ports}")], &deny));
        let is_open = policy.network.lookup(&super::name("h.a.example")).is_ok();
        assert_eq!(
            (!policy.warnings.is_empty(), policy.filesystem.ssh_agent, is_open),
            (warns, has_agent, resolves),
            "{ports}"
        );
    }
}

#[test]
fn a_command_rule_that_reads_as_something_else_is_named() {
    for (list, rule, advice) in [
        ("deny", "git push:*", Some("write \"git push *\"")),
        ("deny", "rm -rf:*", Some("write \"rm -rf *\"")),
        ("allow", "npm test:*", Some("write \"npm test *\"")),
        ("deny", "curl *|sh", Some("\"|\" only inside")),
        ("deny", "cd 'a b';rm *", Some("\";\" only inside")),
        ("deny", "echo *>>.bashrc", Some("\">\" only inside")),
        ("deny", "grep 'a|b' *", None),
        ("deny", r"find * -exec * \;", None),
        ("deny", "rake 'db:*'", None),
        ("allow", "npm run test:*", None),
    ] {
        let found = policy(&format!("commands.{list} = [{rule:?}]")).warnings;
        assert_eq!(found.len(), usize::from(advice.is_some()), "{rule}");
        assert!(advice.is_none_or(|advice| found[0].message.contains(advice)), "{found:?}");
    }
}
