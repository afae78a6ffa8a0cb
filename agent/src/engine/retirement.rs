//! An engine that makes way for the next, and stays to carry the connections in its relay.
//!
//! Their state is in this process alone. All else is in the kernel or written down.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::{Engine, Record, Sandbox, state_file};

/// New lookups queue for this long at most, while those under way are answered. It leaves time
/// to ask upstream a second time.
const LOOKUP_WAIT: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(250);

impl Engine {
    /// Stops taking lookups and connections. Once this returns, it changes no map and no file.
    pub async fn retire(&self) {
        self.is_retired.send_replace(true);
        let sandboxes = self.sandboxes();
        let lookups = sandboxes.iter().map(|sandbox| sandbox.names.finish_lookups());
        timeout(LOOKUP_WAIT, join_all(lookups)).await.ok();
        join_all(sandboxes.iter().map(|sandbox| sandbox.serving.stop())).await;
        block_in_place(|| self.freeze());
        self.datapath.iter().for_each(|datapath| datapath.let_go());
        for sandbox in self.sandboxes() {
            sandbox.save_uses();
            sandbox.log.close();
        }
    }

    /// Returns when the last relayed connection has ended. Until then, each is held to the policy
    /// that the next engine has put in force.
    pub async fn finish_relaying(&self) {
        let mut sandboxes = self.sandboxes();
        loop {
            sandboxes.retain(|sandbox| sandbox.relaying.is_busy());
            if sandboxes.is_empty() {
                return;
            }
            for sandbox in &sandboxes {
                if let Err(error) = block_in_place(|| self.follow_successor(sandbox)) {
                    tracing::info!(sandbox = sandbox.name, "no longer relayed here: {error:#}");
                    sandbox.relaying.stop().await;
                }
            }
            sleep(TICK).await;
        }
    }

    fn follow_successor(&self, sandbox: &Sandbox) -> Result<()> {
        let Record { sources, .. } = state_file::restore(&sandbox.footprint.record())?;
        if sources != *sandbox.sources() {
            let policy = self.compile(&sources, &sandbox.origin, sandbox.outer.as_deref())?;
            // The error would be that the pins cannot be written, and they are no longer ours.
            sandbox.names.set_policy(Arc::new(policy)).ok();
            sandbox.current.write().sources = sources.into();
        }
        Ok(())
    }
}
