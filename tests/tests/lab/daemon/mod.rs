//! The daemon, with no systemd. `cargo xtask e2e` has it under systemd and Docker.

mod access;
mod attach;
mod changes;
mod load;
mod logs;
mod node;
mod reload;
mod restart;
mod targets;

use lab::{Errno, Hello, Lab, OK, OTHER, Probe, Socket};

/// A table of the daemon's configuration.
fn declare(kind: &str, target: &str, policy: &str) -> String {
    format!("[[attach]]\n{kind} = \"{target}\"\npolicy = \"{policy}.toml\"\n")
}

/// Looks the name up, and opens a TLS stream to an echo server on [`OK`].
#[track_caller]
fn stream<'a>(probe: &'a Probe, name: &str) -> Socket<'a> {
    assert!(!probe.resolve(name).is_empty(), "{name} does not resolve");
    let stream = probe.connect(OK.both(443)[0]).unwrap();
    stream.echo(Hello::to(name)).unwrap();
    stream
}

/// Nothing reaches [`OTHER`], over either IP version.
#[track_caller]
fn cannot_reach_other(lab: &Lab, probe: &Probe) {
    let wire = lab.wire();
    for to in OTHER.both(443) {
        assert_eq!(probe.connect(to).err(), Some(Errno::REFUSED));
    }
    assert_eq!(wire.count_to(OTHER), 0);
}

/// The control for that.
#[track_caller]
fn reaches_other(probe: &Probe) {
    OTHER.both(443).into_iter().for_each(|to| probe.echo(to, "free").unwrap());
}

/// The name does not resolve, and the resolver never hears of it. Nor does a hello that names it
/// get to [`OK`].
#[track_caller]
fn cannot_use(lab: &Lab, probe: &Probe, name: &str) {
    let wire = lab.wire();
    let asked = || lab.queries().iter().filter(|query| query.name == name).count();
    let before = asked();
    assert!(probe.resolve(name).is_empty(), "{name} resolves");
    assert!(OK.both(443).into_iter().all(|to| probe.echo(to, Hello::to(name)).is_err()));
    assert!(asked() == before && !wire.carried(name), "{name} got out");
}

/// The socket was reset from outside, with nothing sent on it.
#[track_caller]
fn was_reset(stream: &Socket<'_>) {
    assert_eq!(stream.receive(1), Err(Errno(libc::ECONNABORTED)));
}
