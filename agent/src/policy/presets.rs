//! The policies that are built in.

use super::document::Document;
use super::error::Problem;
use super::text::{nearest, quoted};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preset {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! presets {
    ($($name:literal)*) => {
        &[$(Preset {
            name: $name,
            text: include_str!(concat!("../../../policies/", $name, ".toml")),
        }),*]
    };
}

impl Preset {
    pub const ALL: &[Self] = presets! {
        "apk" "apt" "cargo" "cargo-readonly" "claude-code" "codex" "copilot" "docker-hub"
        "docker-hub-readonly" "docs" "gemini" "ghcr" "ghcr-readonly" "github" "github-readonly"
        "gitlab" "go" "go-readonly" "huggingface" "huggingface-readonly" "maven" "maven-readonly"
        "npm" "npm-readonly" "pypi" "pypi-readonly" "rubygems" "rubygems-readonly"
    };

    pub fn named(name: &str) -> Result<Self, Problem> {
        let name = name.trim();
        let found = (Self::ALL.iter()).find(|preset| preset.name.eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|preset| preset.name).collect();
            let help = match name.to_ascii_lowercase().as_str() {
                "pip" | "python" | "uv" | "poetry" => nearest("pypi", &names),
                "node" | "yarn" | "bun" => nearest("npm", &names),
                "rust" | "crates" | "crates.io" => nearest("cargo", &names),
                "java" | "gradle" => nearest("maven", &names),
                _ => nearest(name, &names),
            };
            Problem::new(format!("there is no preset {}", quoted(name)), help)
        })
    }

    /// The preset that this one is the read-only form of. It takes that one's hosts, for GET alone.
    pub(super) fn base(self) -> Option<Self> {
        Self::named(self.name.strip_suffix("-readonly")?).ok()
    }

    /// The text before its variables and state.
    pub(super) fn rules(self) -> &'static str {
        let before = |text: &'static str, heading| text.split(heading).next().unwrap_or(text);
        ["\n[environment]", "\n[[state]]"].into_iter().fold(self.text, before)
    }

    /// What the preset is for, in one line.
    pub fn description(self) -> Option<String> {
        let document = Document::parse(self.text).ok()?;
        let description = document.root().ok()?.get("description")?;
        description.string().ok().map(String::from)
    }
}
