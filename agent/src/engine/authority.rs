//! Hands a sandbox its certificate authority, and keeps the key for the next daemon.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};

use super::names::Names;
use super::{Engine, Footprint, Sandbox, state_file};
use crate::relay::CallerTrust;

impl Engine {
    /// If the sandbox's policy decrypts, writes the files by which its clients trust the relay,
    /// and gives the variables that point them there.
    pub fn provide_trust(
        &self,
        sandbox: &Sandbox,
        mut caller: CallerTrust,
    ) -> Result<Vec<(String, String)>> {
        let (policy, keys) = (sandbox.policy(), sandbox.names.keys());
        if !policy.network.decrypts() {
            return Ok(Vec::new());
        }
        caller.prefer(&policy.environment);
        let provided = keys.provide(&sandbox.footprint.directory, &caller);
        let environment = provided.context("cannot write the sandbox's CA bundle")?;
        if let Some(saved) = keys.save().filter(|_| self.is_daemon()) {
            state_file::replace(&key_file(&sandbox.footprint), 0, &saved)?;
        }
        Ok(environment)
    }
}

/// Goes on with the authority that the last daemon had for the sandbox, if it had one.
pub(super) fn restore(footprint: &Footprint, names: &Names) -> Result<()> {
    let restored = match fs::read(key_file(footprint)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        saved => saved.and_then(|saved| names.keys().restore(&saved)),
    };
    restored.context("cannot take over the sandbox's certificate authority")
}

fn key_file(footprint: &Footprint) -> PathBuf {
    footprint.beside("key")
}
