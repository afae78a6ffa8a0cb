//! Turns sources into a policy, with no I/O.

use std::collections::BTreeMap;

use super::address::Prefix;
use super::document::{self, Document, Table, Value};
use super::error::{Error, Located, Problem};
use super::filesystem::{Bases, Filesystem, State};
use super::level::Level;
use super::locator::Scheme;
use super::methods::Methods;
use super::network::Network;
use super::presets::Preset;
use super::rule::{Effect, Place, Rule};
use super::sources::Sources;
use super::text::printable;
use super::values::{check_variable, hint, inbound, socket};
use super::{Commands, Mode, Policy, Reviewer, proxy, warnings};

const MOST_RULES: usize = 500_000;
const MOST_PATHS: usize = 10_000;

/// How much of a policy is wanted. A hook is started for every tool call, and needs little of it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Extent {
    #[default]
    Whole,
    /// Without the presets' variables and state.
    Rules,
    /// Without the presets and `[network]`.
    FilesAndCommands,
}

pub(super) fn compile(sources: &Sources, extent: Extent) -> Result<Policy, Error> {
    let mut draft = Draft { extent, ..Draft::default() };
    // A rule that comes earlier is the one reported, so the person's own come before presets.
    for (number, file) in sources.files.iter().enumerate() {
        let kind = match number {
            0 if file.real.is_empty() => Kind::Memory,
            0 => Kind::Top,
            _ => Kind::Included,
        };
        draft.add(&file.label, &file.text, kind, &sources.bases)?;
    }
    let place = Place { source: draft.source("--allow"), line: 0 };
    for text in &sources.allow {
        let rule = Rule::parse(text, Effect::Allow, place);
        draft.rules.push(rule.map_err(|p| p.of("--allow"))?);
    }
    let place = Place { source: draft.source("a grant"), line: 0 };
    for grant in &sources.grants {
        let rule = Rule::parse(&grant.rule, Effect::Allow, place)?;
        draft.rules.push(Rule { private: grant.private, ..rule });
    }
    for name in &sources.presets {
        draft.want(Preset::named(name).map_err(|p| p.of("--preset"))?);
    }
    let mut next = 0;
    while let Some(&preset) = draft.presets.get(next) {
        draft.add_preset(preset, &sources.bases)?;
        next += 1;
    }
    let mut warnings = Vec::new();
    for (variable, url) in &sources.proxies {
        let place = Place { source: draft.source(variable), line: 0 };
        match proxy::rule(url, place) {
            Ok(rule) => draft.rules.push(rule),
            Err(problem) => warnings.push(proxy::unusable(variable, &problem)),
        }
    }
    if let (Some(url), []) = (draft.proxy.take(), &sources.proxies[..]) {
        for (name, value) in proxy::environment(&url) {
            draft.environment.entry(name).or_insert(value);
        }
    }

    let network = Level::new(draft.rules, draft.sources, draft.decrypt_all);
    draft.filesystem.ssh_agent = network.rules.iter().any(|rule| {
        rule.effect == Effect::Allow
            && rule.scheme == Some(Scheme::Ssh)
            && network.is_surely_open(rule)
    });
    let written = draft.own_mode.or(draft.included_mode);
    let audit = written.filter(|(mode, _)| *mode == Mode::Audit && sources.mode.is_none());
    warnings.extend(draft.commands.warnings());
    warnings.extend(warnings::find(&network, &draft.sockets, audit.map(|(_, place)| place)));
    Ok(Policy {
        mode: (sources.mode).or(written.map(|(mode, _)| mode)).unwrap_or_default(),
        warnings,
        network: Network::new(network, &draft.inbound),
        filesystem: draft.filesystem,
        commands: draft.commands,
        reviewer: draft.reviewer,
        environment: draft.environment.into_iter().collect(),
        files: sources.paths.iter().map(Into::into).collect(),
        deadline: sources.deadline(),
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Top,
    /// A top file that nobody has read the includes of.
    Memory,
    Included,
    Preset(&'static str),
}

#[derive(Default)]
struct Draft {
    extent: Extent,
    sources: Vec<String>,
    rules: Vec<Rule>,
    inbound: Vec<Prefix>,
    decrypt_all: bool,
    /// The first that is declared, as a URL.
    proxy: Option<String>,
    presets: Vec<Preset>,
    own_mode: Option<(Mode, Place)>,
    included_mode: Option<(Mode, Place)>,
    filesystem: Filesystem,
    commands: Commands,
    reviewer: Option<Reviewer>,
    sockets: Vec<(String, Place)>,
    environment: BTreeMap<String, String>,
}

/// The file being added.
struct Context<'a> {
    source: u32,
    line_ends: Vec<usize>,
    kind: Kind,
    bases: &'a Bases,
}

impl Context<'_> {
    fn place(&self, value: Value) -> Place {
        let start = value.span().start;
        Place {
            source: self.source,
            line: self.line_ends.partition_point(|end| *end < start) as u32 + 1,
        }
    }
}

impl Draft {
    fn source(&mut self, label: &str) -> u32 {
        self.sources.push(printable(label));
        self.sources.len() as u32 - 1
    }

    fn want(&mut self, preset: Preset) {
        if !self.presets.iter().any(|known| known.name == preset.name) {
            self.presets.push(preset);
        }
    }

    fn add_preset(&mut self, preset: Preset, bases: &Bases) -> Result<(), Error> {
        let text = match self.extent {
            Extent::Whole => |preset: Preset| preset.text,
            Extent::Rules => Preset::rules,
            Extent::FilesAndCommands => return Ok(()),
        };
        let label = format!("preset {}", preset.name);
        if let Some(base) = preset.base() {
            let first = self.rules.len();
            self.add(
                &format!("{label}, from {}", base.name),
                text(base),
                Kind::Preset(base.name),
                bases,
            )?;
            for rule in self.rules[first..].iter_mut().filter(|rule| rule.effect == Effect::Allow) {
                rule.limit(Methods::READ)?;
            }
        }
        self.add(&label, text(preset), Kind::Preset(preset.name), bases)
    }

    fn add(&mut self, label: &str, text: &str, kind: Kind, bases: &Bases) -> Result<(), Error> {
        let context = Context {
            source: self.source(label),
            line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
            kind,
            bases,
        };
        Document::parse(text)
            .and_then(|document| self.add_root(document.root()?, &context))
            .map_err(|located| located.within(&printable(label), text))
    }

    fn add_root(&mut self, root: Table, context: &Context) -> Result<(), Located> {
        root.get("description").map(Value::string).transpose()?;
        if let Some(commands) = root.get("commands") {
            let label = &self.sources[context.source as usize];
            let origin = |value: Value| format!("{label}:{}", context.place(value).line);
            self.commands.add(commands.table(document::COMMANDS)?, origin)?;
        }
        if let Some(reviewer) = root.get("reviewer") {
            self.reviewer.get_or_insert(Reviewer::read(reviewer, context.bases)?);
        }
        if let (Kind::Memory, Some(include)) = (context.kind, root.list("include")?.next()) {
            let help = "Put the included rules in the policy itself.";
            return Err(include.blame(Problem::new("only a file can include another", help)));
        }
        for value in root.list("presets")? {
            self.want(Preset::named(value.string()?).map_err(|p| value.blame(p))?);
        }
        if let Some(value) = root.get("mode") {
            let mode = value.string()?.parse().map_err(|p| value.blame(p))?;
            let setting = Some((mode, context.place(value)));
            match context.kind {
                Kind::Top | Kind::Memory => self.own_mode = setting,
                _ if mode == Mode::Enforce => self.included_mode = setting,
                _ if matches!(self.included_mode, Some((Mode::Audit, _))) => {
                    self.included_mode = setting
                }
                _ => self.included_mode = self.included_mode.or(setting),
            }
        }
        if let Some(network) =
            root.get("network").filter(|_| self.extent != Extent::FilesAndCommands)
        {
            self.add_network(network.table(document::NETWORK)?, context)?;
        }
        if let Some(filesystem) = root.get("filesystem") {
            self.add_filesystem(filesystem.table(document::FILESYSTEM)?, context)?;
        }
        if let Some(environment) = root.get("environment") {
            for (name, value) in environment.entries()? {
                let text = value.string()?;
                check_variable(name, text).map_err(|p| value.blame(p))?;
                (self.environment.entry(name.to_owned())).or_insert_with(|| text.to_owned());
            }
        }
        for value in root.list("state")? {
            let state = state(value, context)?;
            if !(self.filesystem.state.iter()).any(|known| known.path == state.path) {
                self.filesystem.state.push(state);
            }
        }
        Ok(())
    }

    fn add_network(&mut self, network: Table, context: &Context) -> Result<(), Located> {
        for (key, effect) in [("allow", Effect::Allow), ("deny", Effect::Deny)] {
            for value in network.list(key)? {
                if self.rules.len() >= MOST_RULES {
                    return Err(value.blame(Problem::new(
                        format!("a policy holds at most {MOST_RULES} rules"),
                        "Use wildcards and ranges in place of long lists.",
                    )));
                }
                self.rules.push(rule(value, effect, context)?);
            }
        }
        self.decrypt_all |= network.flag("decrypt_all")?;
        if let Some(value) = network.get("proxy") {
            let url = proxy::without_user(value.string()?);
            if url != value.string()?.trim() {
                return Err(value.blame(Problem::new(
                    "a policy cannot hold a proxy's user name or password",
                    "Leave them out here, and give them to the command in HTTPS_PROXY and HTTP_PROXY.",
                )));
            }
            self.rules.push(proxy::rule(&url, context.place(value)).map_err(|p| value.blame(p))?);
            self.proxy.get_or_insert(url);
        }
        for value in network.list("inbound")? {
            let range = inbound(value.string()?).map_err(|p| value.blame(p))?;
            self.inbound.push(range);
        }
        Ok(())
    }

    fn add_filesystem(&mut self, table: Table, context: &Context) -> Result<(), Located> {
        let filesystem = &mut self.filesystem;
        for (key, patterns) in [
            ("allow_write", &mut filesystem.allow_write),
            ("deny_write", &mut filesystem.deny_write),
            ("allow_read", &mut filesystem.allow_read),
            ("deny_read", &mut filesystem.deny_read),
            ("sockets", &mut filesystem.sockets),
        ] {
            for value in table.list(key)? {
                let text = value.string()?;
                let pattern = match key {
                    _ if patterns.len() >= MOST_PATHS => Err(Problem::new(
                        format!("{key} holds at most {MOST_PATHS} paths"),
                        "Name directories or globs in place of single files.",
                    )),
                    "sockets" => socket(text).and_then(|path| context.bases.pattern(path)),
                    _ => context.bases.pattern(text),
                };
                let pattern = pattern.map_err(|p| value.blame(p))?;
                if key == "sockets" {
                    self.sockets.push((pattern.clone(), context.place(value)));
                }
                patterns.push(pattern);
            }
        }
        Ok(())
    }
}

fn rule(value: Value, effect: Effect, context: &Context) -> Result<Rule, Located> {
    let parse =
        |to: Value| Rule::parse(to.string()?, effect, context.place(to)).map_err(|p| to.blame(p));
    if !value.is_table() {
        return parse(value);
    }
    let table = value.table(match effect {
        Effect::Allow => document::ALLOW_RULE,
        Effect::Deny => document::DENY_RULE,
    })?;
    let mut rule = parse(table.get("to").ok_or_else(|| {
        let help = "Add it, as in { to = \"example.com\" }.";
        value.blame(Problem::new("this rule has no \"to\"", help))
    })?)?;
    if let Some(list) = table.get("methods") {
        let mut methods = Methods::NONE;
        for value in table.list("methods")? {
            methods = methods.and(Methods::parse(value.string()?).map_err(|p| value.blame(p))?);
        }
        if methods == Methods::NONE {
            return Err(list.blame(Problem::new(
                "this list has no method",
                "Name some, or leave \"methods\" out for all.",
            )));
        }
        rule.limit(methods).map_err(|p| list.blame(p))?;
    }
    rule.private = table.flag("private")?;
    rule.quiet = table.flag("quiet")?;
    rule.hint = table.get("hint").map(hint).transpose()?.flatten().map(Into::into);
    Ok(rule)
}

fn state(value: Value, context: &Context) -> Result<State, Located> {
    let Kind::Preset(name) = context.kind else {
        return Err(value.blame(Problem::new(
            "only built-in presets have [[state]]",
            "Name the preset in \"presets\", or list the path in \"allow_write\".",
        )));
    };
    let table = value.table(document::STATE)?;
    let strings = |key| -> Result<Vec<String>, Located> {
        let strings = table.list(key)?.map(|value| value.string().map(String::from));
        strings.collect()
    };
    // The tool takes the first of its variables that is set, and its default last.
    let mut path = Err(Problem::new("this state has no path", "Add one."));
    for candidate in strings("path")? {
        path = path.or_else(|_| context.bases.path(&candidate));
    }
    Ok(State {
        name: name.to_owned(),
        path: path.map_err(|p| value.blame(p))?,
        file: table.flag("file")?,
        shared: strings("shared")?,
        seed: strings("seed")?,
        read_only: strings("read_only")?,
    })
}
