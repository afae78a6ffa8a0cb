//! Sandboxes that come and go.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use lab::{Cmd, Lab, OTHER, Signal, wait_until};

use crate::journal::{Journal, Outcome};

const PAUSE: Duration = Duration::from_millis(500);
const POLICY: &str = "/etc/egresswall/guest.toml";

pub fn drive(journal: &Journal, lab: &Lab) {
    lab.write(POLICY, "network.allow = ['ok.example.com', 'api.example.com/org']");
    let flags = format!("--policy {POLICY}");
    let deny = format!(
        "nc -z {} 25; nc -z {} 25; getent hosts forbidden.example.com",
        OTHER.v4(),
        OTHER.v6()
    );
    let fetch = |url| format!("{deny}; curl -fsS --max-time 30 {url}");
    let mut random = fastrand::Rng::with_seed(0);

    journal.repeat_steps(PAUSE, |round| {
        let start = Instant::now();
        let (kind, outcome) = match round % 4 {
            0 => ("a short run", succeeds(lab.run(&flags, fetch("https://ok.example.com")))),
            1 => ("an attach and a detach", attach(lab, &flags, &fetch("http://ok.example.com"))),
            2 => ("a short run", succeeds(lab.run(&flags, fetch("https://api.example.com/org/")))),
            _ => {
                // What it leaves in the background must end too. The kill may come at any stage.
                let script = format!("sleep 600 & for _ in $(seq 100); do {deny}; sleep 0.1; done");
                let run = lab.run(&flags, script).spawn();
                sleep(Duration::from_millis(random.u64(..100)));
                run.signal(Signal::KILL);
                let output = run.wait();
                ("a killed run", (output.code == 128 + 9).ok_or(output.to_string()))
            }
        };
        journal.record(kind, Some(start), outcome);
    });
}

pub fn succeeds(command: Cmd) -> Outcome {
    let output = command.output();
    (output.code == 0).ok_or(output.to_string())
}

fn attach(lab: &Lab, flags: &str, script: &str) -> Outcome {
    let cgroup = lab.cgroup("guest");
    let worked = succeeds(lab.egresswall(format!("attach {flags} --cgroup /sys/fs/cgroup/guest")))
        .and_then(|()| succeeds(lab.workload("guest", "sh").args(["-c", script])));
    let detached = succeeds(lab.egresswall("detach guest"));
    if detached.is_err() {
        // A restart has cut in, before or after either command took effect.
        wait_until("the guest is detached", || {
            lab.egresswall("detach guest").output();
            let status = lab.egresswall("status --json").output().stdout;
            status.contains("\"service\"") && !status.contains("\"guest\"")
        });
    }
    wait_until("the guest's cgroup is empty", || fs::remove_dir(&cgroup).is_ok());
    worked.and(detached)
}
