//! What this pod tells its own readiness probe.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;

use crate::control;

/// In the one writable place that two pods on a node do not share.
const SOCKET: &str = "/dev/shm/ready.sock";

/// Why pods could start unguarded on this node, if they could.
pub struct Readiness(Mutex<Option<String>>);

impl Readiness {
    pub fn serve() -> Result<Arc<Self>> {
        let listener = control::listen(SOCKET.as_ref(), 0, 0o600)?;
        let readiness = Arc::new(Self(Some("it is starting".to_owned()).into()));
        let served = readiness.clone();
        tokio::spawn(async move {
            loop {
                let (mut probe, _) = crate::accept::next(|| listener.accept()).await;
                let answer = served.0.lock().clone().unwrap_or(READY.to_owned());
                probe.write_all(answer.as_bytes()).await.ok();
            }
        });
        Ok(readiness)
    }

    pub fn set(&self, state: Result<()>) {
        let fault = state.err().map(|error| format!("{error:#}"));
        if std::mem::replace(&mut *self.0.lock(), fault.clone()) != fault {
            tracing::info!("{}", fault.map_or(READY.into(), |why| format!("not ready: {why}")));
        }
    }
}

const READY: &str = "ready";

pub fn check_ready() -> Result<()> {
    let mut answer = String::new();
    let asked = UnixStream::connect(SOCKET).and_then(|mut pod| pod.read_to_string(&mut answer));
    asked.context("the engine is not running")?;
    ensure!(answer == READY, answer);
    Ok(())
}
