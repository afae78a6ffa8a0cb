//! Takes the logins out of tools' settings, which also say where a registry is.
//!
//! A login that a variable supplies is not in the file, and stays.

#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod fuzz;

pub type Filter = fn(&str) -> String;

/// By their paths in a home.
pub const FILTERED: [(&str, Filter); 6] = [
    (".npmrc", npm),
    (".yarnrc.yml", npm),
    (".bunfig.toml", bun),
    (".m2/settings.xml", maven),
    (".gradle/gradle.properties", gradle),
    (".bundle/config", bundler),
];

/// `None` if the text holds no login.
pub fn without_logins(text: &str, filter: Filter) -> Option<String> {
    Some(without_users(&filter(text))).filter(|kept| kept != text)
}

/// Takes the user and password out of each URL.
fn without_users(text: &str) -> String {
    let mut parts = text.split("://");
    let first = parts.next();
    let rest = parts.map(|part| {
        let is_end = |c: char| c.is_whitespace() || "/\"'<".contains(c);
        let at = part.split(is_end).next().and_then(|authority| authority.rfind('@'));
        at.filter(|&at| !part[..at].contains('$')).map_or(part, |at| &part[at + 1..])
    });
    Vec::from_iter(first.into_iter().chain(rest)).join("://")
}

fn without<'a>(entries: impl Iterator<Item = &'a str>, is_login: fn(&str) -> bool) -> String {
    entries.filter(|entry| !is_login(entry) || entry.contains("${")).collect()
}

pub fn npm(text: &str) -> String {
    without(text.split_inclusive('\n'), |line| {
        ["_auth", "_password", "npmAuthToken", "npmAuthIdent"].iter().any(|it| line.contains(it))
    })
}

fn gradle(text: &str) -> String {
    // A backslash at the end of a line continues it.
    let mut last = ' ';
    let entries = text.split_inclusive(|c| {
        let ends = c == '\n' && last != '\\';
        last = if c == '\r' { last } else { c };
        ends
    });
    without(entries, |entry| {
        let name = entry.split(['=', ':']).next().unwrap_or_default().to_lowercase();
        ["password", "token", "secret", "key"].iter().any(|word| name.contains(word))
    })
}

/// A login's name is its host's, with `__` for each dot. A few settings have that too.
fn bundler(text: &str) -> String {
    without(text.split_inclusive('\n'), |line| {
        let name = line.split(':').next().and_then(|name| name.strip_prefix("BUNDLE_"));
        match name.unwrap_or_default().split("__").collect::<Vec<_>>()[..] {
            [_] | ["BUILD" | "GEM" | "LOCAL", _] | ["MIRROR", ..] => false,
            [..] => true,
        }
    })
}

fn maven(text: &str) -> String {
    ["password", "passphrase", "httpHeaders"].iter().fold(text.to_owned(), |text, element| {
        let (open, close) = (format!("<{element}>"), format!("</{element}>"));
        let mut parts = text.split(&open);
        let first = parts.next();
        let rest = parts.map(|part| match part.find(&close) {
            Some(end) if !part[..end].contains("${") => &part[end..],
            _ => part,
        });
        Vec::from_iter(first.into_iter().chain(rest)).join(&open)
    })
}

fn bun(text: &str) -> String {
    fn clear(table: &mut toml::Table) {
        let is_literal =
            |value: &toml::Value| value.as_str().is_some_and(|it| !it.starts_with('$'));
        table.retain(|key, value| !(matches!(key, "token" | "password") && is_literal(value)));
        table.iter_mut().filter_map(|(_, value)| value.as_table_mut()).for_each(clear);
    }
    // Bun could not read it either.
    let Ok(whole) = text.parse::<toml::Table>() else { return String::new() };
    let mut kept = whole.clone();
    clear(&mut kept);
    if kept == whole { text.to_owned() } else { kept.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_and_the_rest_stays() {
        let cases: [(Filter, &str, &str); 9] = [
            (npm, "a=1\n//h/:_authToken=hunter2\n", "a=1\n"),
            (npm, "registry=https://me:hunter2@h/@org\n", "registry=https://h/@org\n"),
            (gradle, "signingKey=a\\\r\n hunter2\r\nb=key\r\n", "b=key\r\n"),
            (
                bundler,
                "BUNDLE_GEM__FURY__IO: hunter2\nBUNDLE_GEM__MIT: a\n",
                "BUNDLE_GEM__MIT: a\n",
            ),
            (
                bundler,
                "BUNDLE_MIRROR__HTTPS://A__B/: http://hunter2@h",
                "BUNDLE_MIRROR__HTTPS://A__B/: http://h",
            ),
            (maven, "<a><password>\nhunter2\n</password></a>", "<a><password></password></a>"),
            (
                maven,
                "<httpHeaders><value>hunter2</value></httpHeaders>",
                "<httpHeaders></httpHeaders>",
            ),
            (bun, "a = { url = 'h', token = 'hunter2' }", "[a]\nurl = \"h\"\n"),
            (bun, "token = 'hunter2", ""),
        ];
        for (filter, text, kept) in cases {
            assert_eq!(without_logins(text, filter).as_deref(), Some(kept));
        }
    }

    #[test]
    fn a_variable_is_no_login() {
        let cases: [(Filter, &str); 4] = [
            (npm, "//h/:_authToken=${TOKEN}\nregistry=https://me:${PASSWORD}@h\n"),
            (maven, "<password>${env.PASSWORD}</password>"),
            (bun, "# Mine\n'@org' = { url = 'h', token = '$npm_token' }"),
            (bundler, "---\nBUNDLE_PATH: a__b\nBUNDLE_BUILD__PG: --with\n"),
        ];
        for (filter, text) in cases {
            assert_eq!(without_logins(text, filter), None);
        }
    }
}
