//! The rule that an event calls for.

use std::fmt;

use crate::events::Event;
use crate::policy::{Destination, Reason};

/// An entry of `network.allow`. It holds only characters that are safe to paste.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Need {
    pub to: String,
    pub private: bool,
}

impl Need {
    /// None where no rule would help, or where one would do harm.
    pub fn of(event: &Event) -> Option<Self> {
        // Such an event is shown by its command, so a rule for its host would come as a surprise.
        if event.command.is_some() || event.has_other_remedy() || event.is_beyond_rules() {
            return None;
        }
        let to = event.rule_that_allows()?;
        // What is made from a policy's own rule is valid, and may span ports.
        let is_valid = (event.reason == Some(Reason::PrivateAddress) && event.port.is_none())
            || Destination::parse(&to).is_ok_and(|destination| !destination.is_dns());
        is_valid.then(|| Self { to, private: event.needs_private() })
    }
}

/// As it is written in a policy.
impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.private {
            true => write!(f, "{{ to = \"{}\", private = true }}", self.to),
            false => write!(f, "\"{}\"", self.to),
        }
    }
}
