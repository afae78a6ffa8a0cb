//! The fuzz target for tools' settings.

use super::{FILTERED, without_logins};
use crate::fuzz::{Target, seeds};

pub const TARGETS: &[Target] = &[Target { name: "logins", check: logins, seeds: || seeds(FILES) }];

const FILES: [&str; 5] = [
    "registry=https://me:a@h/\n//h/:_authToken=${A}\n",
    "[install.scopes]\na = { url = 'https://me:a@h', token = 'a' }\n",
    "<server><password>a</password><httpHeaders><value>a</value></httpHeaders></server>",
    "signingKey=a\\\r\n b\r\nc=d\r\n",
    "---\nBUNDLE_GEM__FURY__IO: a\nBUNDLE_BUILD__PG: b\n",
];

/// What a filter leaves holds nothing that it would take for a login.
fn logins(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for (name, filter) in FILTERED {
        let again = without_logins(&text, filter).and_then(|kept| without_logins(&kept, filter));
        assert_eq!(again, None, "{name}");
    }
}
