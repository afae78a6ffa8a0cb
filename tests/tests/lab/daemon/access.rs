//! Who may ask the daemon for what.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use lab::{Caller, Errno, Lab, OK, OTHER, Signal};
use serde_json::json;

const HOST_POLICY: &str = "host_policy = \"host.toml\"";

#[test]
fn a_user_runs_with_no_sudo_and_nothing_is_left() {
    let lab = Lab::with_caller(Caller::User);
    lab.write("/etc/sudoers", "");
    let (web, wire) = (lab.web(), lab.wire());
    let mut daemon = lab.daemon("");
    let before = lab.traces();

    let script =
        format!("curl -sS https://ok.example.com; nc {} 443; egresswall denials", OTHER.v4());
    let output = lab.run("--allow ok.example.com", script).succeeds();

    output.stdout_has("198.51.100.3:443 is not allowed").stderr_has("1 denial");
    assert_eq!((web.hosts(), wire.count_to(OTHER)), (vec!["ok.example.com".to_owned()], 0));
    assert_eq!(lab.traces(), before);
    lab.sh("cat /srv/log/user-1000.jsonl").succeeds().stdout_has("address_not_allowed");
    assert_eq!(daemon.stop(Signal::TERM).code, 0);
    lab.wait_until_clean();
}

#[test]
fn users_see_and_manage_only_their_own() {
    let lab = Lab::with_caller(Caller::User);
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    let sandbox = lab.sandbox("--name mine");
    sandbox.resolve("other.example.com");
    let as_stranger = |arguments: &str| {
        lab.client
            .sh(format!("setpriv --reuid 1001 --regid 1001 --clear-groups egresswall {arguments}"))
    };

    assert_eq!(daemon.sandboxes().len(), 2);
    let own = lab.egresswall("status").succeeds().stdout_has("mine");
    assert!(!own.stdout.contains("service"));
    lab.egresswall("denials --sandbox mine").succeeds().stdout_has("other.example.com");
    lab.egresswall("denials --sandbox service").fails();
    as_stranger("status").succeeds().stdout_has("No sandbox");
    as_stranger("denials --sandbox mine").fails();
    lab.egresswall("detach service").fails().stderr_has("only root");
    lab.egresswall("attach --policy /etc/passwd --cgroup /service").fails().stderr_has("only root");
    lab.run("--user root", "true").exits(125);
}

#[test]
fn a_guarded_root_can_only_read_its_own_events() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    daemon.attach("service", &[]);
    daemon.attach("neighbour", &[]);
    lab.workload_probe("neighbour").resolve("neighbours.example.com");
    daemon.allow("wide", &["*"]);
    let inside = |script: &str| lab.client.sh(script).cgroup(&lab.cgroup("service"));

    for request in [
        "detach service",
        "reload",
        "status",
        "attach --policy /etc/egresswall/wide.toml --cgroup /service",
        "attach --policy /etc/egresswall/wide.toml --cgroup /service --name again",
    ] {
        inside(&format!("egresswall {request}"))
            .fails()
            .stderr_has("from inside the sandbox service");
    }
    inside("cd /root/project; egresswall run --allow '*' -- true")
        .exits(125)
        .stderr_has("attached");
    let own = inside("getent hosts own.example.com; egresswall denials")
        .succeeds()
        .stdout_has("own.example.com");
    assert!(!own.stdout.contains("neighbours"));
    inside("egresswall denials --sandbox neighbour").fails();
    assert!(!lab.was_asked("own.example.com") && !lab.was_asked("neighbours"));
    super::cannot_reach_other(&lab, &lab.workload_probe("service"));

    // With a `run` sandbox it is the same, on the one socket that it can reach.
    for request in ["reload", "status", "detach service"] {
        lab.run("", format!("egresswall {request}")).fails().stderr_has("from inside");
    }
}

#[test]
fn the_host_policy_is_a_ceiling() {
    let lab = Lab::with_caller(Caller::User);
    let _echo = lab.internet.echo([OK.both(443), OK.both(22), OTHER.both(443)].concat());
    lab.write("/etc/egresswall/host.toml", "[network]\nallow = [\"ok.example.com\"]");
    let daemon = lab.daemon(HOST_POLICY);
    let wire = lab.wire();
    let sandbox = lab.sandbox(format!(
        "--allow * --allow ssh://ok.example.com --allow {} --allow [{}]",
        OTHER.v4(),
        OTHER.v6()
    ));

    let stream = super::stream(&sandbox, "ok.example.com");
    assert!(sandbox.resolve("other.example.com").is_empty() && !lab.was_asked("other.example.com"));
    for to in [OTHER.both(443), OK.both(22)].concat() {
        assert_eq!(sandbox.connect(to).err(), Some(Errno::REFUSED));
    }
    assert!(wire.count_to(OTHER) == 0 && wire.packets().iter().all(|packet| packet.port != 22));
    let event = sandbox.event(json!({ "host": "other.example.com", "reason": "denied_by_rule" }));
    assert!(event["rule"].as_str().unwrap().contains("host"), "{event}");
    lab.run("--mode audit", "true").exits(125).stderr_has("audit");

    daemon.allow("host", &["other.example.com"]);
    daemon.root("reload").succeeds();
    super::was_reset(&stream);
    super::cannot_use(&lab, &sandbox, "ok.example.com");
    assert!(!sandbox.resolve("other.example.com").is_empty());

    lab.client.sh("chown dev /etc/egresswall/host.toml").succeeds();
    daemon.root("reload").fails().stderr_has("root's alone");
}

#[test]
fn a_run_inside_a_sandbox_can_only_narrow_it() {
    for with_daemon in [true, false] {
        let lab = Lab::with_caller(Caller::User);
        let (web, wire) = (lab.web(), lab.wire());
        let _daemon = with_daemon.then(|| lab.daemon(""));
        let before = lab.traces();
        let fetch = "for h in ok shared other; do curl -s https://$h.example.com; done; true";
        let inner = "--allow ok.example.com --allow other.example.com";
        let outer = "--allow ok.example.com --allow shared.example.com";

        lab.run(outer, format!("egresswall run {inner} -- sh -c '{fetch}'"))
            .succeeds()
            .stderr_has("denials");
        lab.run(outer, "egresswall run --mode audit -- true").exits(125);

        assert_eq!((web.hosts(), wire.count_to(OTHER)), (vec!["ok.example.com".to_owned()], 0));
        lab::wait_until("nothing is left", || lab.traces() == before);
    }
}

#[test]
fn quotas_hold_each_user() {
    let lab = Lab::with_caller(Caller::User);
    lab.names(&["a.example.com", "b.example.com", "c.example.com"], OK);
    let daemon = lab.daemon("[quotas]\nsandboxes = 1\npins = 4\npolicy_bytes = 1000");
    lab.write("large.toml", "# padding\n".repeat(200));
    lab.run("--policy large.toml", "true").exits(125).stderr_has("your quota is 1000");

    let sandbox = lab.sandbox("--allow *.example.com");
    lab.run("", "true").exits(125).stderr_has("quota");
    let resolved =
        ["a", "b", "c"].map(|label| sandbox.resolve(&format!("{label}.example.com")).len());
    assert_eq!(resolved, [2, 2, 0]);
    daemon
        .root("run --allow c.example.com -- getent hosts c.example.com")
        .dir("/root/project")
        .succeeds();

    sandbox.finish();
    lab.run("--allow c.example.com", "getent hosts c.example.com").succeeds();
}

#[test]
fn malformed_messages_get_an_error_and_harm_nothing() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    let valid = [
        r#""status""#,
        r#""sync""#,
        r#""own_events""#,
        r#""finish""#,
        r#"{"resume":{"id":7}}"#,
        r#"{"update":{"Ok":null}}"#,
        r#"{"detach":{"name":"x"}}"#,
        r#"{"attach":{"name":"x","policy":"/none","target":{"cgroup":"/none/../x"}}}"#,
        r#"{"start":{"name":"x","unix_guard":false,"sources":{"files":[],"paths":[],"presets":["npm"],"allow":["a"],"mode":null,"bases":{"home":null,"project":{"Unix":[47]},"variables":{}}}}}"#,
    ];
    let exchange = |message: &[u8]| {
        let mut socket =
            lab.client.enter(|| UnixStream::connect("/run/egresswall/control.sock")).unwrap();
        socket.write_all(message).ok();
        socket.shutdown(std::net::Shutdown::Write).ok();
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).ok();
        String::from_utf8(reply).unwrap()
    };

    let mut seed = 0x2545_f491_4f6c_dd1d_u64;
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) as usize % below
    };
    for _ in 0..500 {
        let mut message = valid[random(valid.len())].as_bytes().to_vec();
        for _ in 0..random(3) {
            let at = random(message.len());
            match random(3) {
                0 => message[at] = random(256) as u8,
                1 => message.insert(at, b"{}[]\":,0-\\"[random(10)]),
                _ => drop(message.splice(at..at, message[..at].to_vec())),
            }
        }
        message.push(b'\n');
        assert!(
            exchange(&message).ends_with('\n'),
            "no answer to {:?}",
            String::from_utf8_lossy(&message)
        );
    }
    assert!(exchange(format!("{}\n", "[".repeat(100_000)).as_bytes()).contains("failed"));
    assert!(exchange(&vec![b' '; 65 << 20]).contains("over 64 MiB"));

    assert!(daemon.sandboxes().is_empty() && !lab.read(lab::DAEMON_LOG).contains("panicked"));
    lab.run("", "true").succeeds();
}

#[test]
fn metrics_stay_off_the_network_unless_asked_for() {
    let lab = Lab::new();
    let mut daemon = lab.daemon("");
    assert_eq!(lab.listeners("tcp"), []);
    daemon.stop(Signal::TERM);
    daemon.configure("metrics = \"127.0.0.1:9464\"");
    daemon.start();
    daemon.attach("service", &[]);
    let probe = lab.workload_probe("service");
    (0..3).for_each(|_| drop(probe.connect(OTHER.both(443)[0])));

    for way in
        ["--unix-socket /run/egresswall/metrics.sock http://localhost", "http://127.0.0.1:9464"]
    {
        let line = r#"egresswall_denials_total{sandbox="service",owner="0",reason="address_not_allowed"} 3"#;
        lab.sh(format!("curl -sS {way}/metrics")).succeeds().stdout_has(line);
    }
}

#[test]
fn a_connection_from_before_the_attach_counts_as_inside() {
    let lab = Lab::new();
    let daemon = lab.daemon("");
    let mut early = lab.client.sh("nc -N -U /run/egresswall/control.sock").spawn();
    early.write(b"\"status\"\n");
    assert!(early.read_line().contains("status"));
    daemon.attach("service", &[]);
    for pid in lab.client.processes() {
        if std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"nc\n") {
            std::fs::write(lab.cgroup("service").join("cgroup.procs"), pid.to_string()).unwrap();
        }
    }

    early.write(b"{\"detach\":{\"name\":\"service\"}}\n");

    assert!(early.read_line().contains("from inside"));
    assert_eq!(daemon.sandboxes().len(), 1);
}

#[test]
fn run_is_no_way_out_of_a_filtered_cgroup() {
    let lab = Lab::with_caller(Caller::User);
    let _daemon = lab.daemon("");
    let cgroup = lab.cgroup("limited");
    lab.run("", "true").cgroup(&cgroup).succeeds();

    lab.foreign_program_on(&cgroup, 8, true);

    lab.run("", "true").cgroup(&cgroup).exits(125).stderr_has("IPAddressDeny");
}

const LINGER: &str = r#"
import os, socket, struct
path = os.path.dirname(os.environ["EGRESSWALL_EVENTS"]) + "/agent.sock"
server, kept = socket.create_server(("127.0.0.1", 0)), []
for n in range(24):
    stuck = socket.create_connection(server.getsockname())
    kept.append(server.accept())
    stuck.setblocking(False)
    try:
        while True: stuck.send(bytes(1 << 16))
    except BlockingIOError: pass
    stuck.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
    engine = socket.socket(socket.AF_UNIX)
    engine.connect(path)
    socket.send_fds(engine, [b" "], [stuck.fileno()])
    stuck.close()
    engine.close()
print("passed", flush=True)
input()
"#;

#[test]
fn a_socket_that_lingers_holds_up_no_thread_of_the_daemon() {
    let lab = Lab::new();
    let _daemon = lab.daemon("");
    let mut hostile = lab.egresswall("run -- python3 -c").arg(LINGER).spawn();
    assert_eq!(hostile.read_line(), "passed");

    lab.run("--allow ok.example.com", "getent hosts ok.example.com").succeeds();
}

#[test]
fn a_user_cannot_write_to_the_daemons_files() {
    let lab = Lab::with_caller(Caller::User);
    let _daemon = lab.daemon("");
    let _sandbox = lab.sandbox("");
    let files = "/run/egresswall/sandboxes/*/*.json* /srv/log/user-1000.jsonl";

    lab.sh(format!("cat {files}")).succeeds();
    let script =
        format!("for f in {files}; do chmod u+w $f || truncate -s 1G $f && exit 1; done; exit 0");
    lab.sh(script).succeeds();
}
