//! One daemon with many sandboxes, which all take their policy from one file.

use super::FLAT;
use super::reload::{FILE, Reloader};
use crate::compare::{Comparison, Target};
use crate::rig::{self, PLAIN, connection, time};

const SIZES: [(&str, usize); 3] =
    [("1,000 sandboxes", 1000), ("100 sandboxes", 100), ("1 sandbox", 1)];

struct Host<'a> {
    count: usize,
    reloader: Reloader<'a>,
    sandbox: lab::Sandbox<'a>,
}

pub fn row() {
    let labs = SIZES.map(|_| rig::lab());
    let (flags, mut running, mut hosts) = (format!("--policy {FILE}"), Vec::new(), Vec::new());
    for (lab, (name, count)) in labs.iter().zip(SIZES) {
        let policies = ["", "'new.example.com'"]
            .map(|more| format!("presets = ['npm']\nnetwork.allow = ['{PLAIN}', {more}]"));
        let (reloader, daemon) = (Reloader::new(lab, policies), lab.daemon(""));
        let sandbox = lab.sandbox(&flags);
        let crowd = rig::crowd(lab, &flags, count - 1);
        assert_eq!(daemon.sandboxes().len(), count);
        running.push((lab.web(), daemon, crowd));
        hosts.push((name, Host { count, reloader, sandbox }));
    }

    let title = "A connection from one of many sandboxes";
    Comparison::across(title, "µs", &hosts, FLAT, |host| connection(&host.sandbox)).run(15);
    for (title, command) in [
        ("One more `run -- true`", "egresswall run --allow ok.example.com -- true"),
        ("`status`", "egresswall status"),
        ("`reload` that changes nothing", "egresswall reload"),
    ] {
        Comparison::across(title, "ms", &hosts, Target::None, |host| {
            time(&host.reloader.outside, 1, command)
        })
        .run(5);
    }
    Comparison::across("`reload` that changes every sandbox", "ms", &hosts, Target::None, |host| {
        host.reloader.change(host.count)
    })
    .run(1);
}
