//! The same advice for two readers: an agent asks for a rule, and a person adds it.
//!
//! Stored events hold their advice only as words. All that reads those words back is here.

use std::net::IpAddr;

use super::Event;
use crate::policy::Reason;

const ADD: (&str, &str) = ("Add \"", "\" to network.allow.");
const REQUEST: (&str, &str) = ("egresswall request ", " --reason '…'");

impl Event {
    /// Turns advice to add a rule into the command that asks for it.
    pub fn asking(mut self) -> Self {
        let rule = self.fix.as_deref().and_then(|fix| fix.strip_circumfix(ADD.0, ADD.1));
        if let Some(Ok(rule)) = rule.map(shlex::try_quote) {
            self.fix = Some([REQUEST.0, &rule, REQUEST.1].concat());
        }
        self
    }

    pub(super) fn advises(&self, rule: &str) -> bool {
        self.fix.as_ref().is_some_and(|fix| fix.contains(rule))
    }

    /// Whether its `fix` is something other than an allow rule.
    pub fn has_other_remedy(&self) -> bool {
        self.fix.is_some() && !self.advises("network.allow") && !self.advises(REQUEST.0)
    }

    /// The `fix`, for a reader outside the sandbox.
    pub fn fix_outside(&self) -> Option<String> {
        let fix = self.fix.as_ref()?;
        let rule =
            fix.strip_circumfix(REQUEST.0, REQUEST.1).and_then(|rule| shlex::split(rule)?.pop());
        // Earlier releases advised a whole address, and the web's ports for any private name.
        if self.reason == Some(Reason::PrivateAddress)
            || rule
                .as_deref()
                .or(fix.strip_circumfix(ADD.0, ADD.1))
                .is_some_and(|to| to.parse::<IpAddr>().is_ok())
        {
            return self.usual_fix();
        }
        Some(rule.map_or_else(|| fix.clone(), |rule| [ADD.0, &rule, ADD.1].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_quoted_for_the_shell_and_back() {
        let fix = "Add \"[2001:db8::3]:443\" to network.allow.";
        let event = Event::allowed(None).fix(fix).asking();
        assert_eq!(
            event.fix.as_deref(),
            Some("egresswall request '[2001:db8::3]:443' --reason '…'")
        );
        assert_eq!(event.fix_outside().as_deref(), Some(fix));
    }
}
