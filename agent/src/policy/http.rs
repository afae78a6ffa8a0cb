//! HTTP rules: which names they touch, and what they say about one request.

use agent_common::{Access, Protocol};
use foldhash::HashMap;
use percent_encoding::percent_decode_str;

use super::index::Patterns;
use super::methods::Methods;
use super::name::Name;
use super::network::Refusal;
use super::path::{self, Tree};
use super::ports::{Span, find, key, overlay};
use super::rule::{Effect, Rule};
use super::text::printable;

/// A request, as far as rules look at it.
#[derive(Clone, Copy, Debug)]
pub struct HttpRequest<'a> {
    pub name: &'a Name,
    pub port: u16,
    pub tls: bool,
    /// The server is at a private address, which only some of the name's rules may reach.
    pub private: bool,
    pub method: &'a str,
    /// The path, with any query.
    pub target: &'a str,
    pub websocket: bool,
    /// Why a server might act on another method or path than these, if it might.
    pub disguise: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpRefusal {
    pub refusal: Refusal,
    /// It holds no query and no control character. It is empty if the reason says it all.
    pub message: Box<str>,
    pub fix: Option<Box<str>>,
}

impl From<Refusal> for HttpRefusal {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, message: Box::default(), fix: None }
    }
}

impl HttpRequest<'_> {
    pub(super) fn path(&self) -> &str {
        self.target.split(['?', '#']).next().unwrap_or_default()
    }

    fn query_has(&self, wanted: impl Fn(&str) -> bool) -> bool {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        !query.is_empty()
            && query
                .split(['&', ';'])
                .any(|pair| wanted(&percent_decode_str(pair).decode_utf8_lossy()))
    }

    /// Where the push will go, if this is the request with which git opens one.
    pub(super) fn announced_push(&self) -> Option<String> {
        let repository = self.path().strip_suffix("/info/refs")?;
        self.query_has(|pair| pair == "service=git-receive-pack")
            .then(|| format!("{repository}/git-receive-pack"))
    }

    /// The flags, any of which opens a port to this request.
    pub(super) fn spoken(&self) -> Access {
        Access::UNCHECKED | if self.tls { Access::TLS } else { Access::HTTP | Access::OTHER }
    }

    fn origin(&self) -> String {
        let (scheme, usual) = if self.tls { ("https", 443) } else { ("http", 80) };
        let port = if self.port == usual { String::new() } else { format!(":{}", self.port) };
        format!("{scheme}://{}{port}", self.name)
    }

    /// `GET https://example.com/a`, fit for a terminal.
    pub fn label(&self) -> String {
        let cut = |text: &str, most| printable(&text[..text.floor_char_boundary(most)]);
        let method = if self.websocket { "A WebSocket to".into() } else { cut(self.method, 20) };
        format!("{method} {}{}", self.origin(), cut(self.path(), 200))
    }

    /// A rule that would allow it, if one can be written in characters that are safe to paste.
    pub(super) fn fix(&self) -> Option<String> {
        let (method, path) =
            (Methods::needed(self.method, self.websocket).to_string(), self.path());
        let is_safe =
            path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%@+".contains(&byte));
        (is_safe && path.len() <= 200 && !method.is_empty() && path::Pattern::parse(path).is_ok())
            .then(|| {
                format!(
                    "Add {{ to = \"{}{path}\", methods = [\"{method}\"] }} to network.allow.",
                    self.origin()
                )
            })
    }
}

/// What the HTTP rules of a name say about a request.
pub(super) enum Finding {
    /// No HTTP rule objects, and a rule for the whole host allows it.
    Free,
    Allowed(u32),
    Denied(u32),
    AmbiguousPath(&'static str),
    Disguised(&'static str),
    Uncovered,
}

/// The HTTP rules of one host pattern.
#[derive(Clone, Debug, Default)]
struct Site {
    ports: Vec<Span<()>>,
    allow: Tree,
    deny: Tree,
    allows: Vec<u32>,
    denies: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Sites {
    sites: Patterns<Site>,
    spans: HashMap<u32, Vec<Span<Access>>>,
}

impl Sites {
    pub fn new(rules: &[Rule]) -> Self {
        let mut all = Self::default();
        for (number, rule) in (0..).zip(rules) {
            let Some(http) = &rule.http else { continue };
            let Some(site) = all.sites.entry(&rule.hosts) else { continue };
            let spans = rule.spans();
            site.ports.extend(spans.iter().map(|span| span.with(())));
            all.spans.insert(number, spans);
            if rule.effect == Effect::Allow {
                site.allow.insert(&http.path, number);
                site.allows.push(number);
            } else {
                site.deny.insert(&http.path.folded(), number);
                site.denies.push(number);
            }
        }
        for Site { ports, .. } in all.sites.values_mut() {
            ports.sort_unstable_by_key(|span| span.first);
            ports.dedup_by(|next, kept| {
                let adjoins = next.first <= kept.last + 1;
                if adjoins {
                    kept.last = kept.last.max(next.last);
                }
                adjoins
            });
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn touch(&self, name: &Name) -> bool {
        !self.is_empty() && self.sites.covering(name).next().is_some()
    }

    /// The ports that the name's HTTP rules speak of.
    pub fn ports(&self, name: &Name) -> Vec<Span<()>> {
        (self.sites.covering(name))
            .fold(Vec::new(), |ports, site| overlay(&ports, &site.ports, |_, _| Some(())))
    }

    /// The allow rules of a name.
    pub fn allows<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = u32> {
        self.sites.covering(name).flat_map(|site| site.allows.iter().copied())
    }

    /// If HTTP deny rules leave no request of an allow rule on these ports, the last that it takes.
    /// It looks at no more than `most`.
    pub fn denier(
        &self,
        rules: &[Rule],
        allow: &Rule,
        ports: &Span<Access>,
        most: usize,
    ) -> Option<u32> {
        let http = allow.http.as_ref()?;
        let (path, mut left) = (http.path.folded(), http.methods);
        let denies = self.sites.around(&allow.hosts).flat_map(|site| site.deny.around(&path, most));
        denies.take(most).find(|number| {
            if find(&self.spans[number], ports.first).is_some_and(|span| span.last >= ports.last)
                && let Some(deny) = &rules[*number as usize].http
            {
                left = left.without(deny.methods);
            }
            left == Methods::NONE
        })
    }

    /// `whole` says that a rule with no path or methods allows the request.
    pub fn judge(&self, rules: &[Rule], request: &HttpRequest, whole: bool) -> Finding {
        let sites = self.sites.covering(request.name);
        let reaches = |number: u32| {
            let span = find(&self.spans[&number], key(Protocol::Tcp, request.port));
            span.is_some_and(|span| span.value.has(request.spoken() | Access::DENY))
        };
        let applies = |number: u32, methods| {
            rules[number as usize].http.as_ref().is_some_and(|http| http.methods.meets(methods))
                && reaches(number)
        };
        let denies = || sites.clone().flat_map(|site| site.denies.iter().copied());
        let has_denies = denies().any(reaches);
        if whole && !has_denies {
            return Finding::Free;
        }

        let segments = path::segments(request.path());
        // With no segments, only the rules that have no path are found.
        let known = segments.as_deref().unwrap_or_default();
        if has_denies {
            let suspected = Methods::suspected(request.method, request.websocket);
            let denying = |number| applies(number, suspected);
            let joined: Vec<_> = known.iter().map(|segment| path::folded(segment)).collect();
            let split: Vec<_> =
                known.iter().flat_map(|segment| segment.split('/')).map(path::folded).collect();
            let denier = |site: &Site| {
                [&split, &joined]
                    .into_iter()
                    .find_map(|path| site.deny.find(path, |_, _| true, &denying))
            };
            match (sites.clone().find_map(denier), &segments) {
                (Some(rule), _) => return Finding::Denied(rule),
                (None, Err(why)) if denies().any(denying) => return Finding::AmbiguousPath(why),
                (None, _) => {}
            }
        }

        let needed = Methods::needed(request.method, request.websocket);
        let allowing = |number| {
            applies(number, needed) && (rules[number as usize].private || !request.private)
        };
        let allower =
            |path, free| sites.clone().find_map(|site| site.allow.find(path, free, &allowing));
        let finding =
            match allower(&[][..], path::is_plain).or_else(|| allower(known, path::is_plain)) {
                Some(rule) => Finding::Allowed(rule),
                None if whole => Finding::Free,
                None => {
                    return match segments {
                        Err(why) if self.allows(request.name).any(allowing) => {
                            Finding::AmbiguousPath(why)
                        }
                        _ if allower(known, |_, _| true).is_some() => {
                            Finding::AmbiguousPath("it has an encoded \"/\", \"?\" or \"#\"")
                        }
                        _ => Finding::Uncovered,
                    };
                }
            };
        let overridden = || {
            let found = request.query_has(|pair| {
                // PHP reads a dot in a key as an underscore.
                let key =
                    pair.split('=').next().unwrap_or_default().trim().strip_prefix(['_', '.']);
                key.is_some_and(|key| key.eq_ignore_ascii_case("method"))
            });
            found.then_some("its query has \"_method\", which overrides the method")
        };
        request.disguise.or_else(overridden).map_or(finding, Finding::Disguised)
    }
}
