//! Many sandboxes, and one that floods.

use lab::{Errno, Lab, OK, OTHER};
use serde_json::json;

const FLOOD: &str = r#"
import socket, sys
lookups = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
for n in range(int(sys.argv[1]), int(sys.argv[2])):
    label = b"n%d" % n
    query = b"\0\1\1\0\0\1\0\0\0\0\0\0" + bytes([len(label)]) + label + b"\7example\3net\0\0\1\0\1"
    lookups.sendto(query if n % 5 else query[: n % len(query)], ("198.51.100.53", 53))
    with socket.socket() as stream:
        stream.connect_ex(("198.51.100.3", 1000 + n % 60000))
"#;

#[test]
fn a_flood_neither_starves_a_neighbour_nor_grows_the_daemon() {
    let lab = Lab::new();
    let _echo = lab.internet.echo(OK.both(443));
    let names: Vec<_> = (0..20).map(|n| format!("n{n}.example.com")).collect();
    lab.names(&names.iter().map(String::as_str).collect::<Vec<_>>(), OK);
    let daemon = lab.daemon("");
    daemon.attach("noisy", &[]);
    let quiet = lab.sandbox("--allow *.example.com");
    let flood =
        |range: &str| lab.workload("noisy", "python3").args(["-c", FLOOD]).words(range).spawn();
    let wire = lab.wire();
    flood("0 20000").wait().succeeded();
    let warm = daemon.memory();

    let flooding = flood("20000 80000");
    for (port, name) in (1..).zip(&names) {
        super::stream(&quiet, name);
        assert_eq!(
            quiet.connect(OTHER.both(port)[usize::from(port % 2)]).err(),
            Some(Errno::REFUSED)
        );
    }
    flooding.wait().succeeded();

    assert!(wire.count_to(OTHER) == 0 && !lab.was_asked("example.net"));
    (1..=20).for_each(|port| drop(quiet.event(json!({ "port": port }))));
    let noisy = &daemon.sandboxes()[0];
    let denied: u64 =
        noisy["denied"].as_object().unwrap().values().filter_map(|count| count.as_u64()).sum();
    assert!(denied >= 80_000, "{noisy}");
    let growth = daemon.memory().saturating_sub(warm);
    assert!(growth < 8 << 20, "it grew by {growth} bytes");
}

/// `EGRESSWALL_SANDBOXES` sets how many, for a larger run.
#[test]
fn many_sandboxes_share_one_daemon() {
    let count: u64 =
        std::env::var("EGRESSWALL_SANDBOXES").map_or(30, |count| count.parse().unwrap());
    let lab = Lab::new();
    let mut daemon = lab.daemon("");
    let idle = daemon.memory();
    let script = "getent hosts ok.example.com; read -r _; getent hosts ok.example.com && ! getent hosts other.example.com";
    let start = |_| {
        let mut run = lab.run("--preset npm --allow ok.example.com", script).spawn();
        assert!(run.read_line().contains("ok.example.com"));
        run
    };
    let runs: Vec<_> = (0..count).map(start).collect();
    let each = (daemon.memory() - idle) / count;
    assert_eq!(daemon.sandboxes().len() as u64, count);

    daemon.stop(lab::Signal::KILL);
    let restart = std::time::Instant::now();
    daemon.start();
    println!(
        "{idle} bytes idle, {each} more for each of {count}; taken over in {:?}",
        restart.elapsed()
    );

    runs.into_iter().for_each(|run| drop(run.wait().succeeded()));
    lab::wait_until("all have ended", || daemon.sandboxes().is_empty());
    assert!(!lab.was_asked("other.example.com"));
}
