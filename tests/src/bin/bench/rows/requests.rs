//! HTTPS requests under a rule for GET on one path, beside two proxies that decrypt to do the same.

use std::net::TcpStream;

use lab::{CA, Lab, Probe, Process, Site, Web};

use crate::clients::{BODY, HOST};
use crate::compare::{Comparison, Target};
use crate::peers::{self, SQUID};
use crate::rig::{self, Large, numbers};

const MITMPROXY: &str = "127.0.0.1:8081";

/// A server that does as little as it can for a request.
pub fn web(lab: &Lab) -> Web<'_> {
    let server = format!(
        "access_log off; keepalive_requests 100000000; \
         location / {{ return 200 '{BODY}'; }} location /org/large {{ }}"
    );
    lab.web_with(Site { server: &server, ..Site::default() })
}

pub fn row() {
    let lab = rig::lab();
    let _web = web(&lab);
    let (_squid, _mitmproxy) = (squid(&lab), mitmproxy(&lab));
    lab.write(
        "/srv/policy.toml",
        format!("network.allow = [{{ to = '{HOST}/org', methods = ['GET'] }}]"),
    );
    let (sandbox, outside) = (lab.sandbox("--policy /srv/policy.toml"), lab.probe());
    let by_mitmproxy =
        format!("SSL_CERT_FILE=/srv/mitmproxy/mitmproxy-ca-cert.pem PROXY={MITMPROXY}");
    let by_squid = format!("PROXY={SQUID}");
    for (probe, way) in [(&*sandbox, ""), (&outside, &by_squid), (&outside, &by_mitmproxy)] {
        let refused = format!(
            "export LC_ALL=C {way}; curl -s -x \"$PROXY\" -o /dev/null -w '%{{http_code}}' https://{HOST}/x"
        );
        assert_eq!(numbers(probe, refused), [403.0], "{way} enforces the rule");
    }

    let (sandbox, outside, by_squid, by_mitmproxy) = (&sandbox, &outside, &by_squid, &by_mitmproxy);
    let requests = |title: &str, how: &'static str| {
        let rate = move |probe: &Probe, way: &str| {
            numbers(probe, format!("{way} bench client requests {how}"))[0]
        };
        Comparison::new(title, "a second", "egresswall", move || rate(sandbox, ""))
            .beside("no firewall", Target::None, move || rate(outside, ""))
            .beside("Squid with ssl-bump", Target::AtLeast(2.0), move || rate(outside, by_squid))
            .beside("mitmproxy", Target::AtLeast(10.0), move || rate(outside, by_mitmproxy))
    };
    let title = "HTTPS requests under an HTTP rule";
    requests(title, "keep").headline(title).run(11);
    requests(&format!("{title}, each on a new connection"), "close").run(11);

    let large = Large::new(&lab, &format!("https://{HOST}"), 1 << 30);
    let speed = |probe, proxy| large.speed(probe, &format!("--http1.1 --proxy '{proxy}'"));
    let title = "1 GiB download under an HTTP rule";
    Comparison::new(title, "GB/s", "egresswall", || speed(sandbox, ""))
        .beside("no firewall", Target::None, || speed(outside, ""))
        .beside("Squid with ssl-bump", Target::None, || speed(outside, SQUID))
        .run(3);
}

/// It signs with the lab's CA, whose key is P-256 like egresswall's.
fn squid(lab: &Lab) -> Process {
    lab.sh("cat /srv/web/ca.pem /srv/web/ca.key > /srv/bump.pem").succeeds();
    let rules = format!(
        "http_port {SQUID} ssl-bump tls-cert=/srv/bump.pem generate-host-certificates=on\n\
         sslcrtd_program /usr/lib/squid/security_file_certgen\ntls_outgoing_options cafile={CA}\n\
         acl hello at_step SslBump1\nssl_bump peek hello\nssl_bump bump all\n\
         acl listed dstdomain -n {HOST}\nacl reads method GET HEAD\nacl below urlpath_regex ^/org(/|$)\n\
         http_access allow CONNECT listed\nhttp_access allow listed reads below\n"
    );
    peers::squid_with(lab, &rules)
}

fn mitmproxy(lab: &Lab) -> Process {
    let (host, port) = MITMPROXY.split_once(':').expect("an address");
    let command = lab.client.command("mitmdump").words(format!(
        "--quiet --listen-host {host} --listen-port {port} --set confdir=/srv/mitmproxy \
         --set ssl_verify_upstream_trusted_ca={CA} --set"
    ));
    let rule = format!("block_list=#!(~m GET & ~u ^https://{HOST}/org)#403");
    command.arg(rule).spawn().until(|| lab.client.enter(|| TcpStream::connect(MITMPROXY).is_ok()))
}
