//! Changes to running sandboxes: a new policy, a new ceiling, and changes on the host.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};

use super::sandbox::{Current, host_files};
use super::{Engine, Origin, Sandbox};
use crate::policy::{Policy, Sources};
use crate::relay::{BUNDLE, CallerTrust};

/// Marks the failure of a change of policy that has taken place all the same.
#[derive(Debug, thiserror::Error)]
#[error("{0}: the new policy is in force, but not all of its effects")]
struct InForce(String);

/// Whether the policy is the new one, after an attempt to change it.
pub fn is_in_force<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().err().is_none_or(anyhow::Error::is::<InForce>)
}

impl Engine {
    /// A sandbox's policy, within the ceiling that applies to it.
    pub(super) fn compile(
        &self,
        sources: &Sources,
        origin: &Origin,
        outer: Option<&Sandbox>,
    ) -> Result<Policy> {
        let policy = Policy::compile(sources)?;
        let ceiling = match (outer, origin) {
            (Some(outer), _) => Some(outer.policy()),
            (None, Origin::Run { .. }) => self.settings.read().ceiling.clone(),
            // Root chose this policy, as it chose the ceiling.
            (None, Origin::Attached(_) | Origin::Namespace) => None,
        };
        Ok(match ceiling {
            Some(ceiling) => policy.within(&ceiling)?,
            None => policy,
        })
    }

    /// Puts a new policy in force, and resets the connections that it does not allow. Gives what
    /// there is to tell. After an error the old one stays, unless [`is_in_force`] says otherwise.
    pub fn set_policy(&self, sandbox: &Sandbox, sources: Sources) -> Result<Vec<String>> {
        self.amend_policy(sandbox, |old| sources.succeeding(old))
    }

    /// The same, for a policy that is made from the one in force.
    pub fn amend_policy(
        &self,
        sandbox: &Sandbox,
        change: impl FnOnce(&Sources) -> Sources,
    ) -> Result<Vec<String>> {
        let _changing = self.changing.lock();
        let sources = change(&sandbox.sources());
        if sources == *sandbox.sources() {
            return Ok(Vec::new());
        }
        let size = sources.size();
        // A user who is over a quota that was lowered can still take rules away.
        if size > sandbox.current.read().size {
            self.check_policy_quota(sandbox.owner, &sources, Some(sandbox.id()))?;
        }
        let policy = self.compile(&sources, &sandbox.origin, sandbox.outer.as_deref())?;
        let unsettled = sandbox.footprint.unsettled();
        let written = std::fs::write(&unsettled, "").map_err(Into::into);
        if let Err(error) = written.and_then(|()| sandbox.write_down(&sources, self.is_daemon())) {
            // A full disk must not keep a rule in force. Emptying the record takes no room, and
            // has the next daemon close the sandbox and not bring the old policy back.
            tracing::error!(sandbox = sandbox.name, "a restart will close it: {error:#}");
            std::fs::File::options()
                .write(true)
                .truncate(true)
                .open(sandbox.footprint.record())
                .ok();
        }
        let old = sandbox.current.read().clone();
        let new = Current { size, sources: sources.into(), policy: policy.into(), ..old.clone() };
        // Reports that are still on their way were judged by the old policy.
        self.drain();
        if let Err(error) = sandbox.enforce(new) {
            sandbox.write_down(&old.sources, self.is_daemon()).ok();
            sandbox.enforce(old).context("cannot restore the old policy")?;
            sandbox.is_unsettled.store(true, Ordering::Relaxed);
            return Err(error);
        }
        let resets = self.settle(sandbox).with_context(|| InForce(sandbox.name.clone()))?;
        std::fs::remove_file(unsettled).ok();
        let rules = sandbox.policy().network.rule_count();
        Ok(vec![format!(
            "{}: policy changed. Rules: {rules}. Connections reset: {resets}.",
            sandbox.name
        )])
    }

    /// What cannot be put under a ceiling that has changed gets nothing.
    pub(super) fn compile_or_close(
        &self,
        name: &str,
        sources: &Sources,
        origin: &Origin,
        outer: Option<&Sandbox>,
    ) -> Policy {
        let compiled = self.compile(sources, origin, outer);
        compiled
            .inspect_err(|error| tracing::error!(sandbox = name, "allowed nothing: {error:#}"))
            .unwrap_or_default()
    }

    /// Holds a sandbox against a ceiling that has changed. The old policy is never kept.
    pub fn refit(&self, sandbox: &Sandbox) -> Result<usize> {
        let old = sandbox.current.read().clone();
        let policy = self.compile_or_close(
            &sandbox.name,
            &old.sources,
            &sandbox.origin,
            sandbox.outer.as_deref(),
        );
        self.drain();
        if let Err(error) = sandbox.enforce(Current { policy: policy.into(), ..old.clone() }) {
            tracing::error!(sandbox = sandbox.name, "allowed nothing: {error:#}");
            // The empty policy takes no room in the maps.
            sandbox.enforce(Current { policy: Arc::default(), ..old })?;
        }
        self.settle(sandbox)
    }

    /// Carries out all that follows from a new policy, whichever part fails. Counts the resets.
    fn settle(&self, sandbox: &Sandbox) -> Result<usize> {
        let extend =
            |resets| Ok(sandbox.guard.extend(sandbox.policy().deadline).map(|()| resets)?);
        let mut outcomes = vec![sandbox.reset_forbidden().and_then(extend)];
        if !sandbox.footprint.directory.join(BUNDLE).exists() {
            outcomes.push(self.provide_trust(sandbox, CallerTrust::default()).map(|_| 0));
        }
        outcomes.extend(self.inside(sandbox).iter().map(|inner| self.refit(inner)));
        sandbox.is_unsettled.store(outcomes[0].is_err(), Ordering::Relaxed);
        outcomes.into_iter().sum()
    }

    /// Finishes a change of policy that failed, or whose engine died, half way.
    pub(super) fn settle_again(&self, sandbox: &Sandbox) -> Result<()> {
        let _changing = self.changing.lock();
        let settled = self.refit(sandbox).context("cannot finish a change of policy");
        settled.map(|_| drop(std::fs::remove_file(sandbox.footprint.unsettled())))
    }

    /// Takes in a changed `resolv.conf`, hosts file or set of addresses.
    pub(super) fn refresh(&self, sandbox: &Sandbox) -> Result<()> {
        let _changing = self.changing.lock();
        let files = host_files(&sandbox.origin, &sandbox.network)?;
        let mut current = sandbox.current.read().clone();
        if *current.own_addresses != files.own_addresses {
            current.own_addresses = files.own_addresses.as_slice().into();
            current.configure(&sandbox.guard, sandbox.doors, &sandbox.origin)?;
            *sandbox.current.write() = current;
        }
        sandbox.names.set_host(files)?;
        Ok(())
    }
}

impl Sandbox {
    fn enforce(&self, current: Current) -> Result<()> {
        self.names.set_policy(current.policy.clone()).context("cannot update the pins")?;
        current.configure(&self.guard, self.doors, &self.origin)?;
        // Last, since the programs judge a flow afresh only once.
        self.guard.forget_verdicts()?;
        *self.current.write() = current;
        Ok(())
    }
}
