//! Judges a URL that a tool is about to open.

use anyhow::{Context, Result, bail, ensure};
use url::Url;

use super::files::Hidden;
use crate::events::Event;
use crate::policy::{Destination, Host, Policy, Reason};

pub const METHODS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
const WEB: &[&str] = &["https", "http", "wss", "ws"];
const PUNCTUATION: [char; 8] = [',', ';', '!', ')', '}', '"', '\'', '`'];

/// Whether a field of an MCP tool's input is a URL, as opposed to text that may mention one.
pub fn is_target(key: &str, text: &str) -> bool {
    let (key, text) = (key.to_ascii_lowercase(), text.trim());
    let named = ["url", "urls", "uri", "href"].iter().any(|end| key.ends_with(end));
    let scheme = Url::parse(text).map(|url| url.scheme().to_owned());
    let scheme = scheme.as_deref().unwrap_or_default();
    if WEB.contains(&scheme) || matches!(scheme, "file" | "view-source") {
        return named || !text.contains(char::is_whitespace);
    }
    // Browsers complete "shop.example.com/cart".
    let host = text.trim_start_matches("//").split(['/', ':', '?', '#']).next().unwrap_or_default();
    named && (host.trim_matches('.').contains('.') || WEB.contains(&&*host.to_ascii_lowercase()))
}

/// The web URLs in running text.
pub fn in_prose(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"'`<>".contains(c));
    words.flat_map(|word| word.match_indices("://").map(move |(at, _)| (word, at))).filter_map(
        |(word, at)| {
            let starts = |scheme: &&str| {
                let start = at.checked_sub(scheme.len())?;
                word.get(start..at)?.eq_ignore_ascii_case(scheme).then_some(start)
            };
            let url = &word[WEB.iter().find_map(starts)?..];
            let url = &url[..url.floor_char_boundary(8192)];
            Some(url.trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '}']))
        },
    )
}

/// The URLs that JavaScript finds between spaces. To it, a quote or a bracket ends none.
pub fn as_words(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|c: char| (c.is_whitespace() && c != '\u{85}') || c == '\u{feff}');
    let urls = words.filter(|word| word.contains("://")).filter_map(|word| Url::parse(word).ok());
    // With a sentence's punctuation in its host, one leads nowhere.
    let is_web = |url: &Url| {
        let host = url.host_str().unwrap_or_default().trim_end_matches('.');
        WEB.contains(&url.scheme()) && !host.ends_with(PUNCTUATION)
    };
    urls.filter(is_web).map(String::from)
}

/// None where only the sandbox can tell.
pub fn judge(text: &str, method: &str, policy: &Policy, hidden: &Hidden) -> Result<Option<Event>> {
    let text = text.trim().trim_start_matches("view-source:");
    // Browsers and other libraries disagree on which host such a URL names.
    let before_query = text.split(['?', '#']).next().unwrap_or_default();
    ensure!(!before_query.contains('\\'), "its URL holds a backslash");
    let url = match Url::parse(text) {
        Ok(url) if url.has_authority() => Ok(url),
        _ if text.contains("://") => Url::parse(text),
        _ => Url::parse(&format!("https://{text}")),
    };
    let url = url.context("its URL is not valid")?;
    match url.scheme() {
        "file" => {
            let path = url.to_file_path().ok().context("its file URL names another host")?;
            return hidden.judge(&[&path.to_string_lossy()]);
        }
        scheme if !WEB.contains(&scheme) => bail!("its URL is not for the web"),
        _ => {}
    }

    let target = Destination::parse(url.as_str())?;
    let target = if url.scheme().starts_with("ws") { target } else { target.with_method(method) };
    let event = match target.explain(&policy.network) {
        Ok((_, rule)) => Event::allowed(Some(&rule)),
        // The sandbox's own servers need no rule.
        Err(no) if no.refusal.rule.is_none() && is_loopback(&target.host) => return Ok(None),
        Err(no) => Event {
            fix: no.fix.map(Into::into),
            ..Event::refused(policy.mode, no.refusal).message(no.message)
        },
    };
    let mut event = match &target.host {
        Host::Name(name) => event.host(name.as_str()),
        Host::Address(address) => event.ip(*address),
    };
    if event.reason == Some(Reason::AddressNotAllowed) {
        event = event.message(format!("No address rule covers {target}."));
    }
    let protocol =
        if url.scheme().ends_with("ps") || url.scheme() == "wss" { "tls" } else { "http" };
    Ok(Some(event.protocol(protocol).port(target.port).request(method, url.path()).worded()))
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str().rsplit('.').next() == Some("localhost"),
        Host::Address(address) => {
            address.is_loopback() || std::net::IpAddr::from(*address).is_unspecified()
        }
    }
}
