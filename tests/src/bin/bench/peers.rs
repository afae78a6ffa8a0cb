//! The others in the field, each set up to allow `ok.example.com`.

use std::env;
use std::net::TcpStream;

use lab::{Lab, Probe, Process};

/// Anthropic's sandbox-runtime, ready for the words of a command.
pub const SRT: &str = "/srv/peers/node_modules/.bin/srt --settings /srv/srt.json";
/// The same for nono, which also has to be shown the lab's programs.
pub const NONO: &str = "env NONO_NO_UPDATE_CHECK=1 /srv/peers/bin/nono run --silent \
                        --allow-cwd --read /srv/bin --allow-domain ok.example.com --";
pub const SQUID: &str = "127.0.0.1:3128";

/// Squid on the client at [`SQUID`], with no cache and no log.
pub fn squid(lab: &Lab) -> Process {
    let rules = "acl listed dstdomain -n ok.example.com\nhttp_access allow listed\n";
    squid_with(lab, &format!("http_port {SQUID}\n{rules}"))
}

/// The same, with its own port and rules.
pub fn squid_with(lab: &Lab, rules: &str) -> Process {
    let config = format!(
        "{rules}http_access deny all\n\
         cache deny all\naccess_log none\ncache_log /dev/null\npid_filename none\n\
         cache_effective_user nobody\npinger_enable off\nvisible_hostname client\n"
    );
    lab.write("/srv/squid.conf", config);
    let squid = lab.client.command("squid").words("-N -f /srv/squid.conf");
    let is_up = || TcpStream::connect(SQUID).is_ok();
    squid.spawn().until(|| lab.client.enter(is_up))
}

/// A probe inside [`SRT`] or [`NONO`].
pub fn probe(lab: &Lab, peer: &str) -> Probe {
    install(lab);
    let probe = Probe::start(lab.command("env").words(peer).arg("probe"));
    let (status, output) = probe.sh("curl -fsS --max-time 10 https://other.example.com");
    assert!(matches!(status, 22 | 56), "`{peer}` should refuse an unlisted name: {output}");
    probe
}

/// Makes [`SRT`] and [`NONO`] work, from the copies that `cargo xtask bench` installs.
pub fn install(lab: &Lab) {
    const SETTINGS: &str = r#"{
        "network": {"allowedDomains": ["ok.example.com"], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    }"#;
    if !lab.exists("/srv/peers") {
        let this = env::current_exe().expect("find this program");
        let target = this.ancestors().nth(2).expect("cargo's build directory");
        lab.share(target.join("peers"), "/srv/peers");
        lab.write("/srv/srt.json", SETTINGS);
    }
}
