//! An engine for one `run`, where there is no daemon.
//!
//! It is two processes. The keeper only waits, so that someone is left to clean up if the engine
//! is killed.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::protocol::line;
use super::{Client, Reply, Server};
use crate::engine::{self, Engine, Footprint};
use crate::sys::{close_inherited, fork};

const ENGINE_DIED: &str =
    "the engine has died. The sandbox stays closed: open connections go on, but no name resolves";

/// Starts a private engine, through sudo unless this is root.
pub fn start_private() -> Result<Client> {
    let (ours, theirs) = UnixStream::pair()?;
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let mut command = Command::new(&program);
    if !rustix::process::geteuid().is_root() {
        command = Command::new("sudo");
        // The caller's PATH often leads into the project, where a sandbox may have put a `sudo`.
        command.env("PATH", "/run/wrappers/bin:/usr/bin:/bin:/usr/local/bin");
        command
            .args(["--prompt", "[egresswall needs root for its firewall] password for %p: ", "--"])
            .arg(&program);
    }
    // sudo closes every descriptor but the standard three.
    command.arg("engine").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    let status = command.status().context(
        "cannot start the engine, which takes root. Install sudo, or call `egresswall run --user USER` as root",
    )?;
    ensure!(
        status.success(),
        "cannot start the engine, which takes root. Let this user run `sudo {} engine`",
        program.display()
    );
    Ok(Client::new(ours))
}

/// Serves the `run` at the other end of standard input. The first process returns at once.
pub fn serve_private() -> Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream.peer_addr().context("`engine` is for `run` to start")?;
    if fork()?.is_some() {
        return Ok(());
    }
    detach()?;
    let id = engine::new_id();
    let outcome = match fork()? {
        None => serve(id, &stream),
        Some(engine) => keep(id, engine, &stream),
    };
    if let Err(error) = outcome {
        tell(&stream, format!("{error:#}"));
    }
    Ok(())
}

fn serve(id: SandboxId, stream: &UnixStream) -> Result<()> {
    engine::runtime()?.block_on(async {
        let engine = Engine::private(id)?;
        stream.set_nonblocking(true)?;
        Server::new(engine, None)
            .serve_starter(tokio::net::UnixStream::from_std(stream.try_clone()?)?)
            .await
    })
}

fn keep(id: SandboxId, engine: Pid, mut stream: &UnixStream) -> Result<()> {
    if waitpid(engine, None)? == WaitStatus::Exited(engine, 0) {
        return Ok(());
    }
    tell(stream, ENGINE_DIED.to_owned());
    // The command goes on until `run` sends anything or hangs up.
    stream.read_exact(&mut [0]).ok();
    Footprint::find(id)?.remove()?;
    // The sandboxes that were inside it.
    Footprint::sweep();
    Ok(())
}

fn tell(mut stream: &UnixStream, message: String) {
    // With `run` gone there is nobody to tell.
    stream
        .set_nonblocking(false)
        .and_then(|()| stream.write_all(&line(&Reply::Failed(message))?))
        .ok();
}

/// Leaves the caller's session, directory and streams, so that its signals and pipes are its own.
fn detach() -> Result<()> {
    nix::unistd::setsid()?;
    std::env::set_current_dir("/")?;
    if std::env::var_os(crate::engine::LOG_VARIABLE).is_none() {
        nix::unistd::dup2_stderr(std::fs::File::options().write(true).open("/dev/null")?)?;
    }
    // A lock or a pipe that the caller had open must not stay open here.
    let kept: Vec<_> =
        std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name()).collect();
    for fd in kept.iter().filter_map(|name| name.to_str()?.parse::<i32>().ok()).filter(|&fd| fd > 2)
    {
        close_inherited(fd);
    }
    Ok(())
}
