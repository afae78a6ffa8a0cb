//! A container with Docker's default capabilities and `NET_ADMIN`, which guards itself.

use lab::{Errno, Family, OK, OTHER, Probe};
use serde_json::{Value, json};

use super::{STOP, container, docker, host};
use crate::guest::{Finally, POLICY, root};

/// What the Feature gives a container, and the guest's own programs in place of an image's.
const FEATURE: &str = "--cap-add NET_ADMIN --security-opt no-new-privileges \
    -v /usr:/usr:ro -v /usr/lib:/lib:ro -v /etc/egresswall:/etc/egresswall:ro -v /srv/start:/start:ro";

#[test]
fn guards_itself_with_net_admin_alone() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    lab.write(POLICY, "network.allow = ['ok.example.com:7', 'db:5432']");
    lab.write("/srv/start", include_str!("../../../../deploy/devcontainer/egresswall/start"));
    root(&lab, "docker network create app");
    let db = container(&lab, "--net app --name db");
    let listener = db.listen((Family::V4.unspecified(), 5432).into()).unwrap();
    root(&lab, format!("docker run --detach --net app --name agent {FEATURE} agent sleep 1000"));
    let agent = Probe::start(docker(&lab, "exec --interactive --user 1000 agent probe"));
    agent.echo(OTHER.at(Family::V4, 7), "free").unwrap();

    root(&lab, "docker exec agent sh /start").stdout_has("nftables alone");

    let wire = lab.wire();
    assert!(agent.resolve("ok.example.com").contains(&OK.ip(Family::V4)));
    agent.echo(OK.at(Family::V4, 7), "\0allowed").unwrap();
    let query = agent.connect((agent.resolve("db")[0], 5432).into()).unwrap();
    listener.accept().unwrap().send("row").and_then(|()| query.expect("row")).unwrap();
    assert!(agent.resolve("secret.example.net").is_empty());
    assert_ne!(agent.sh("egresswall detach namespace").0, 0);
    assert_eq!(agent.connect(OTHER.at(Family::V4, 7)).err(), Some(Errno::REFUSED));
    assert!(agent.sh("egresswall denials").1.contains("198.51.100.3:7"));
    assert_eq!(agent.sh("egresswall doctor").0, 0);
    assert!(wire.count_to(OTHER) == 0 && !wire.carried("secret"));

    let on_host = format!("run --net host {FEATURE} agent sh /start");
    docker(&lab, on_host).fails().stderr_has("--even-on-host");
}

/// The manual's steps. The list of withdrawn Features is put where the CLI need not fetch it.
const PROJECT: &str = concat!(
    "set -e
    mkdir -p /srv/project /tmp/devcontainercli-root && cd /srv/project
    cp -r '/host",
    env!("CARGO_MANIFEST_DIR"),
    "/../deploy/devcontainer' .devcontainer
    cp /srv/egresswall.deb .devcontainer/egresswall/egresswall_0.deb
    echo {} > /tmp/devcontainercli-root/control-manifest.json
    touch -d tomorrow /tmp/devcontainercli-root/control-manifest.json"
);
const UP: &str = "devcontainer up --workspace-folder /srv/project --id-label lab=feature \
    --update-remote-user-uid-default never";
const HOOKS: [&str; 5] = ["onCreate", "updateContent", "postCreate", "postStart", "postAttach"];
/// Has the firewall come up well after the CLI has started the user's shell.
const LATE: &str =
    "until /bin/grep -qs -e -li[c] /proc/*/cmdline; do /bin/sleep 1; done; /bin/sleep 5";

#[test]
fn the_feature_confines_the_user_from_the_first_command_on() {
    let (lab, _echo) = host();
    let _finally = Finally(&lab, STOP);
    root(&lab, include_str!("image.sh"));
    root(&lab, PROJECT);
    let attempt = |who: &str| format!("nc -z {} 7; echo {who} $? >> ~/attempts", OTHER.v4());
    let path = "/srv/project/.devcontainer/devcontainer.json";
    let mut config: Value = lab.read(path).parse().unwrap();
    config["image"] = json!("base");
    HOOKS.iter().for_each(|hook| config[format!("{hook}Command")] = json!(attempt(hook)));
    lab.write(path, config.to_string());
    let policy = "network.allow = ['ok.example.com:7', '198.51.100.8:7', '198.51.100.9:7']";
    lab.write("/srv/project/.devcontainer/egresswall/policy.toml", policy);
    root(&lab, "chown -R 1000 /srv/project");
    let wire = lab.wire();

    eprintln!("building and starting");
    root(&lab, UP);

    let id = root(&lab, "docker ps --quiet --filter label=lab=feature").stdout;
    let id = id.trim();
    let enter = || Probe::start(docker(&lab, format!("exec -i --user vscode {id} probe")));
    let agent = enter();
    let refused = HOOKS.map(|hook| format!("{hook} 1\n")).concat();
    assert_eq!(agent.read("/home/vscode/attempts").unwrap(), refused);
    assert!(agent.resolve("ok.example.com").contains(&OK.ip(Family::V4)));
    agent.echo(OK.at(Family::V4, 7), "\0allowed").unwrap();
    assert!(agent.sh("sudo egresswall detach namespace").1.contains("no new privileges"));
    assert_eq!(agent.sh("touch /workspaces/project/notes").0, 0);
    for script in [
        "egresswall detach namespace",
        "touch /etc/egresswall/agent.toml",
        "touch /workspaces/project/.devcontainer/devcontainer.json",
        "mv /workspaces/project/.devcontainer /workspaces/project/old",
    ] {
        assert_ne!(agent.sh(script).0, 0, "{script}");
    }

    // What the agent can leave for root, and for its own shell at the next start.
    let plant = format!(
        r#"cd && rm attempts && echo '{}' > .profile
        for program in sleep egresswall mkdir; do
            printf '#!/bin/sh\nid -u >> /home/vscode/users\nexec /bin/%s "$@"\n' $program > bin/$program
        done
        chmod +x bin/* && sleep 3"#,
        attempt("profile")
    );
    assert_eq!(agent.sh(plant).0, 0);
    eprintln!("starting again");
    drop(agent);
    root(&lab, format!("docker exec {id} sed -i '1i {LATE}' /usr/local/share/egresswall/start"));
    root(&lab, format!("docker stop {id} && {UP}"));

    let agent = enter();
    let attempts = || agent.read("/home/vscode/attempts").unwrap();
    lab::wait_until("the shell has run", || attempts().contains("profile"));
    assert!(attempts().lines().all(|line| line.ends_with(" 1")), "{}", attempts());
    assert!(attempts().contains("postStart"));
    assert!(agent.read("/home/vscode/users").unwrap().lines().all(|user| user == "1000"));
    assert_eq!(agent.sh("egresswall doctor").0, 0);
    assert_eq!(wire.count_to(OTHER), 0);

    root(&lab, format!("docker exec {id} /bin/egresswall detach namespace"));
    assert!(agent.sh(attempt("free")).0 == 0 && wire.count_to(OTHER) > 0);
}
