//! What an engine and its sandboxes cost a process that is in none of them.

use std::cell::RefCell;
use std::thread::sleep;
use std::time::Duration;

use lab::{Daemon, Lab, Process, Signal};

use super::datagrams::Sink;
use crate::compare::{Comparison, Target};
use crate::rig::{self, Large, connection};

/// The kernel turns its cgroup hooks on for the whole machine at once. So a second lab would be no
/// control, and the engine has to come and go between samples.
struct Switch<'a> {
    lab: &'a Lab,
    running: RefCell<Option<(Daemon<'a>, Process)>>,
}

impl Switch<'_> {
    fn sample(&self, with_engine: bool, work: impl Fn() -> f64) -> f64 {
        let mut running = self.running.borrow_mut();
        if running.is_some() != with_engine {
            if let Some((mut daemon, crowd)) = running.take() {
                crowd.wait().succeeded();
                daemon.stop(Signal::TERM);
                self.lab.wait_until_clean();
            } else {
                let daemon = self.lab.daemon("");
                *running = Some((daemon, rig::crowd(self.lab, "--allow ok.example.com", 4)));
            }
            // The kernel frees programs and maps in the background.
            sleep(Duration::from_millis(50));
        }
        work()
    }

    fn compare(&self, title: &str, unit: &'static str, target: Target, work: impl Fn() -> f64) {
        let title = format!("Outside any sandbox: {title}");
        Comparison::new(&title, unit, "a daemon with 4 sandboxes", || self.sample(true, &work))
            .beside("no engine", target, || self.sample(false, &work))
            .run(31);
    }
}

pub fn row() {
    let lab = rig::lab();
    let (_web, sink, large) = (lab.web(), Sink::new(&lab), Large::plain(&lab, 1 << 28));
    let (probe, switch) = (lab.probe(), Switch { lab: &lab, running: RefCell::default() });
    let (time, rate) = (Target::AtMost(1.05), Target::AtLeast(0.95));

    switch.compare("a connection", "µs", time, || connection(&probe));
    switch.compare("64-byte datagrams", "a second", rate, || sink.rate(&probe, "unconnected"));
    switch.compare("a 256 MiB download", "GB/s", rate, || large.speed(&probe, "-4"));
}
