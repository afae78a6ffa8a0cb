//! No outside process acts for the command. Every service here is a mock in the lab, or started by the test.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use lab::{Caller, Family, Lab, OTHER};

use super::{Inside, for_both_callers, outside, run_with};

/// A listener that anyone may connect to.
pub fn mock(lab: &Lab, path: impl AsRef<Path>) -> UnixListener {
    let path = lab.project().join(path);
    lab.client.enter(|| {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let listener = UnixListener::bind(&path).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o777)).unwrap();
        listener
    })
}

pub fn was_called(listener: &UnixListener) -> bool {
    listener.set_nonblocking(true).unwrap();
    std::iter::from_fn(|| listener.accept().ok()).count() > 0
}

#[test]
fn no_outside_process_acts_for_the_command() {
    for_both_callers(|lab| {
        let paths = [
            "/run/docker.sock",
            "/run/systemd/private",
            "/run/dbus/system_bus_socket",
            "/tmp/service.sock",
            "../service.sock",
            "service.sock",
        ];
        let mut listeners = Vec::from(paths.map(|path| mock(lab, path)));
        outside(lab, "mkfifo ~/fifo");
        let (datagrams, mut fifo) = lab.client.enter(|| {
            listeners.push(
                UnixListener::bind_addr(&SocketAddr::from_abstract_name("service").unwrap())
                    .unwrap(),
            );
            let datagrams = UnixDatagram::bind(lab.home().join("datagram.sock")).unwrap();
            datagrams.set_nonblocking(true).unwrap();
            (
                datagrams,
                File::options()
                    .read(true)
                    .write(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(lab.home().join("fifo"))
                    .unwrap(),
            )
        });
        // As systemd gives each user a part of the tree.
        let (user, home) = (lab.caller.name(), lab.home().display());
        let prepare = format!(
            "install -m 4755 /usr/bin/id /srv/setuid-id; chmod 777 {home}/datagram.sock
             mkdir /sys/fs/cgroup/elsewhere; chown -R {user} /sys/fs/cgroup/elsewhere /sys/fs/cgroup/cgroup.procs"
        );
        lab.client.sh(prepare).succeeds();
        let far = OTHER.at(Family::V4, 7000);
        let server = lab.internet.enter(|| TcpListener::bind(far).unwrap());
        // Yama would otherwise refuse the control too.
        let traceable = "import ctypes; ctypes.CDLL(None).prctl(0x59616d61, ctypes.c_ulong(-1), 0, 0, 0); print(flush=True); input()";
        let mut victim = lab.command("python3").args(["-Sc", traceable]).spawn();
        victim.read_line();
        lab.write("/srv/doors.py", include_str!("doors.py"));

        // What each way reached, as the far side saw it, and what the script says worked.
        let mut attempt = |launcher: &str| {
            let (ip, port, pid) = (far.ip(), far.port(), victim.pid());
            lab.write(
                "/srv/attempt",
                format!("exec {launcher} python3 -S /srv/doors.py {pid} 9<>/dev/tcp/{ip}/{port}"),
            );
            let output = lab
                .command("script")
                .args(["-qec", "exec bash /srv/attempt", "/dev/null"])
                .succeeds()
                .stdout_has("tried all");
            let mut reached: Vec<_> = listeners.iter().map(was_called).collect();
            reached.extend([datagrams.recv(&mut [0]).is_ok(), fifo.read(&mut [0]).is_ok()]);
            reached.push(server.accept().unwrap().0.read(&mut [0]).unwrap() > 0);
            (reached, output.stdout)
        };

        let (reached, said) = attempt("egresswall run --");
        assert!(!reached.contains(&true) && !said.contains("open:"), "{reached:?}\n{said}");

        let (reached, said) = attempt("");
        assert!(!reached.contains(&false), "{reached:?}\n{said}");
        let privileged = if lab.caller == Caller::Root { "terminal" } else { "setuid" };
        for door in ["signal", "memory", "ptrace", "clone3", "cgroup.procs", privileged] {
            assert!(
                said.contains(&format!("open: {door}")),
                "{door} is closed with no sandbox too: {said}"
            );
        }
    });
}

#[test]
fn tmux_and_sudo_start_nothing_outside() {
    for_both_callers(|lab| {
        outside(lab, "tmux new-session -d cat; tmux -S in-project new-session -d cat");
        let attempts = "tmux run-shell 'touch ~/by-default'; tmux -S in-project run-shell 'touch ~/by-path'; sudo -n touch ~/by-sudo; ls ~";

        assert_eq!(lab.run("", attempts).succeeds().stdout, "project\n");

        assert_eq!(outside(lab, "ls ~"), "project\n");
        assert_eq!(outside(lab, attempts), "by-default\nby-path\nby-sudo\nproject\n");
    });
}

#[test]
fn a_caching_resolver_is_no_side_road() {
    for_both_callers(|lab| {
        // As systemd-resolved leaves it, with a stub that would look up any name.
        let upstream = lab::RESOLVER.v4();
        lab.write("/run/systemd/resolve/stub-resolv.conf", "nameserver 127.0.0.53\n");
        lab.client.sh("ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf").succeeds();
        let stub = format!(
            "-k -C /dev/null -x /run/stub.pid -R -h -z -u root -g root -a 127.0.0.53 -S {upstream}"
        );
        let is_up = || lab.client.enter(|| TcpStream::connect("127.0.0.53:53").is_ok());
        let _stub = lab.client.command("dnsmasq").words(stub).spawn().until(is_up);
        let varlink = mock(lab, "/run/systemd/resolve/io.systemd.Resolve");
        let (nscd, (tell, asked)) = (mock(lab, "/run/nscd/socket"), mpsc::channel());
        // It hangs up with no answer, after which the C library asks DNS.
        thread::spawn(move || {
            for mut stream in nscd.incoming().flatten() {
                let mut request = [0; 256];
                let length = stream.read(&mut request).unwrap_or(0);
                let _ = tell.send(String::from_utf8_lossy(&request[..length]).into_owned());
            }
        });
        let nscd_was_asked = || asked.try_iter().any(|request| request.contains("example.com"));
        let ask_resolved = "nc -NUz /run/systemd/resolve/io.systemd.Resolve";

        let script = format!(
            "{ask_resolved}; getent ahostsv4 ok.example.com && ! getent ahostsv4 other.example.com"
        );
        lab.run("--allow ok.example.com", script).succeeds().stdout_has(&lab::OK.v4().to_string());
        assert!(!nscd_was_asked());
        assert!(!was_called(&varlink) && !lab.was_asked("other.example.com"));

        outside(lab, &format!("{ask_resolved}; getent ahostsv4 other.example.com"));
        assert!(nscd_was_asked() && was_called(&varlink) && lab.was_asked("other.example.com"));
    });
}

#[test]
fn named_sockets_open_and_the_sandboxs_own_work() {
    for_both_callers(|lab| {
        let named =
            [mock(lab, "/run/docker.sock"), mock(lab, "../db/db.sock"), mock(lab, "dev.sock")];
        let other = mock(lab, "../other.sock");
        for listener in named {
            thread::spawn(move || {
                let (mut stream, _) = listener.accept().unwrap();
                let mut request = Vec::new();
                stream.read_to_end(&mut request).unwrap();
                stream.write_all(&request.to_ascii_uppercase()).unwrap();
            });
        }
        let inside =
            Inside::with(lab, "sockets = ['unix:///var/run/docker.sock', '~/db', '*.sock']");

        let answers = inside.can("for path in /var/run/docker.sock ~/db/db.sock dev.sock; do echo ping | nc -NU $path; done");
        assert_eq!(answers, "PING\n".repeat(3));
        assert!(inside.0.sh("nc -NUz ~/other.sock").0 != 0 && !was_called(&other));
        for address in ["/tmp/own", "own", "@own"] {
            let script = format!(
                "nc -lU {address} < /dev/null & until echo inside | nc -NU {address} 2> /dev/null; do sleep 0.01; done; wait"
            );
            assert_eq!(inside.can(&script), "inside\n");
        }

        inside.finish().stderr_has("hands over the host: through Docker");
    });
}

#[test]
fn a_socket_is_not_reached_through_a_planted_symlink() {
    let lab = Lab::new();
    let docker = mock(&lab, "/run/docker.sock");
    lab.run("", "ln -s /run/docker.sock dev.sock").succeeds();

    let run = run_with(&lab, "[filesystem]\nsockets = ['dev.sock']").words("-- nc -NUz dev.sock");

    run.exits(125).stderr_has("leads through the symlink");
    assert!(!was_called(&docker));
}

#[test]
fn the_engines_socket_cannot_be_named() {
    let lab = Lab::new();
    let _daemon = lab.daemon("");
    let run = run_with(&lab, "[filesystem]\nsockets = ['/run/egresswall']").words("-- true");
    run.exits(125).stderr_has("could grant itself any host");
}

#[test]
fn an_engines_socket_at_a_relative_path_cannot_be_named() {
    let lab = Lab::new();
    let _daemon = lab.daemon("");
    let second_name = "touch ../engine && mount --bind /run/egresswall/control.sock ../engine";
    lab.client.sh(second_name).dir(lab.project()).succeeds();

    let run = run_with(&lab, "[filesystem]\nsockets = ['../engine']").words("-- true");

    run.env("EGRESSWALL_SOCKET", "../engine").exits(125).stderr_has("could grant itself any host");
}

#[test]
fn a_socket_as_a_standard_stream_carries_data_and_cannot_be_redirected() {
    let lab = Lab::new();
    let (mut ours, theirs) = lab.client.enter(|| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
    });
    let script = "import socket; print(input(), socket.socket(fileno=0).family.name)";
    let mut command = lab.egresswall("run -- python3 -Sc").arg(script).into_std();
    let mut child = command
        .stdin(OwnedFd::from(theirs.try_clone().unwrap()))
        .stdout(OwnedFd::from(theirs))
        .spawn()
        .unwrap();
    drop(command);

    ours.write_all(b"hello\n").unwrap();
    let mut answer = String::new();
    let read = ours.read_to_string(&mut answer);

    assert!(read.is_ok() || read.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset));
    assert_eq!(answer, "hello AF_UNIX\n");
    assert!(child.wait().unwrap().success());
}
