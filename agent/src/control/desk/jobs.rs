//! Work that the engine hands to a sandbox's `run`, which is outside and is the user.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use agent_common::maps::SandboxId;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Desk, Question, Ruling};
use crate::control::foreign::Foreign;
use crate::control::{Peer, Reply, Server, send_message};

/// For a `run` that is stopped, and so cannot keep the reviewer's time.
const SLACK: Duration = Duration::from_secs(5);

/// Each comes with a socket.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Job {
    /// The socket gives a [`Question`], and takes a [`Ruling`].
    Review,
    /// The socket gives a directory with three streams, and takes an exit status.
    Run { words: Vec<String> },
}

impl Server {
    /// Takes the socket on which a `run` waits for jobs, and makes a link to `program` for each
    /// unsandboxed command.
    pub(in crate::control) fn employ(
        &self,
        id: u32,
        program: PathBuf,
        peer: &Peer,
        socket: Option<Foreign<OwnedFd>>,
    ) -> Result<Reply> {
        let sandbox = self.engine.sandbox(SandboxId(id)).filter(|sandbox| peer.is_run_of(sandbox));
        let sandbox = sandbox.context("only a sandbox's own `run` can work for it")?;
        *self.desk(&sandbox).jobs.lock() = Some(socket.context("no socket was given")?);
        let links = sandbox.footprint.directory.join("bin");
        for rule in &sandbox.policy().commands.unsandboxed {
            std::fs::create_dir_all(&links)?;
            match std::os::unix::fs::symlink(&program, links.join(rule.program())) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => {
                    made.with_context(|| format!("cannot make a link for {}", rule.program()))?
                }
            }
        }
        Ok(Reply::Done(Vec::new()))
    }
}

impl Desk {
    pub(super) fn hand_over(&self, job: &Job, socket: impl AsFd) -> Result<()> {
        let jobs = self.jobs.lock();
        let jobs = jobs.as_ref().context("this sandbox has no `run` to start it")?;
        send_message(jobs, job, &[socket.as_fd()]).context("cannot hand it to `run`")
    }

    pub(super) async fn review(&self, question: &Question, timeout: Duration) -> Result<Ruling> {
        let (mut ours, theirs) = tokio::net::UnixStream::pair()?;
        let theirs = theirs.into_std()?;
        theirs.set_nonblocking(false)?;
        self.hand_over(&Job::Review, theirs)?;
        let mut answer = Vec::new();
        let exchange = async {
            ours.write_all(&serde_json::to_vec(question)?).await?;
            ours.shutdown().await?;
            (&mut ours).take(4096).read_to_end(&mut answer).await
        };
        tokio::time::timeout(timeout + SLACK, exchange)
            .await
            .context("`run` does not answer")??;
        ensure!(!answer.is_empty(), "`run` gave no answer");
        Ok(serde_json::from_slice(&answer)?)
    }
}
