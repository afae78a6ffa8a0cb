//! A kernel that cannot tell Unix sockets apart, as Ubuntu's before 7.1. `cargo xtask vm without_bpf`
//! boots one. Emulation is slow, so each test asks much of one sandbox.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::thread;

use lab::{Caller, Lab};
use serde_json::json;

use super::doors::{mock, was_called};
use super::{Inside, outside};
use crate::approval::hook;

#[test]
#[ignore = "takes a kernel before 7.1 with no BPF security module"]
fn the_engine_and_the_ssh_agent_are_reached() {
    let lab = Lab::with_caller(Caller::User);
    lab.write("../bin/review", "#!/bin/sh\necho allow\n");
    outside(&lab, "chmod +x ~/bin/review");
    let agent = mock(&lab, "../agent.sock");
    // It holds no key, and says so to whatever it is asked.
    thread::spawn(move || {
        let (mut client, _) = agent.accept().unwrap();
        while client.read(&mut [0; 64]).is_ok_and(|length| length > 0) {
            client.write_all(&[0, 0, 0, 5, 12, 0, 0, 0, 0]).unwrap();
        }
    });
    let policy = lab.policy(
        "network.allow = ['ssh://ok.example.com']\nreviewer.command = '~/bin/review'\ncommands.unsandboxed = ['touch *']",
    );
    let review = hook("PreToolUse", "Bash", json!({"command": "make"}));
    let script = format!(
        "exec 2>&1; egresswall request other.example.com --reason tests; {review}
         grep -q make $EGRESSWALL_EVENTS && echo logged; touch ~/from-outside; ssh-add -l; egresswall run -- true; echo inner $?"
    );

    let run = lab.run(policy, script).env("SSH_AUTH_SOCK", "/home/dev/agent.sock");

    let said = run.succeeds().stdout;
    for words in
        ["is open", "\"allow\"", "logged", "has no identities", "`lsm=` boot option", "inner 125"]
    {
        assert!(said.contains(words), "no {words:?} in: {said}");
    }
    assert!(lab.exists("../from-outside"));
}

#[test]
#[ignore = "takes a kernel before 7.1 with no BPF security module"]
fn named_sockets_open_and_no_other_gets_anything() {
    let lab = Lab::with_caller(Caller::User);
    let named = mock(&lab, "../named.sock");
    thread::spawn(move || {
        for mut client in named.incoming().flatten() {
            let _ = client.write_all(b"named");
        }
    });
    let address = SocketAddr::from_abstract_name("other").unwrap();
    let abstracted = lab.client.enter(|| UnixListener::bind_addr(&address).unwrap());
    let others = [mock(&lab, "other.sock"), abstracted];
    lab.write("/srv/sockets.py", include_str!("without_bpf.py"));
    let inside = Inside::with(&lab, "sockets = ['~/named.sock']");

    assert_eq!(inside.can("python3 -S /srv/sockets.py"), "all as expected\n");

    assert!(!others.iter().any(was_called));
    outside(&lab, "nc -NUz other.sock; nc -NUz @other");
    assert!(others.iter().all(was_called));
    inside.finish().stderr_has("could not listen on a Unix socket");
}

#[test]
#[ignore = "takes a kernel before 7.1 with no BPF security module"]
fn under_another_supervisor_there_are_only_pairs() {
    let lab = Lab::new();
    let other = mock(&lab, "other.sock");
    // It holds the listener of a filter that allows everything.
    let supervisor = "import ctypes, os, struct
allow = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
assert ctypes.CDLL(None).syscall(317, 1, 8, struct.pack('HP', 1, ctypes.addressof(allow))) > 0
os.system('egresswall run -- nc -vNUz other.sock')";

    let output = lab.command("python3").args(["-Sc", supervisor]).succeeds();

    output.stderr_has("another program supervises").stderr_has("not supported");
    assert!(!was_called(&other));
}
