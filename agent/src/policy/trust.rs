//! Remembers which content of a project's policy the person has accepted.
//!
//! Each policy has a record of its own, replaced by a rename, so concurrent runs need no lock.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::error::{Error, Problem};
use super::filesystem::directory_in;
use super::sources::Sources;
use super::text::printable_path;

const VERSION: u32 = 1;
const LARGEST_RECORD: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// For a person who browses the store. The record's name is what ties it to the policy.
    #[serde(default)]
    policy: String,
    #[serde(default)]
    sha256: String,
}

/// How a policy stands with the trust store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trust {
    Trusted,
    Changed,
    Unknown,
}

/// The directory of trust records, which may not exist yet. No sandbox may write to it.
pub fn trust_store() -> PathBuf {
    let state = directory_in("XDG_STATE_HOME").unwrap_or_else(|| {
        let home = directory_in("HOME").or_else(std::env::home_dir);
        let home = home.filter(|home| home.is_absolute());
        home.unwrap_or_else(|| "/nonexistent".into()).join(".local/state")
    });
    state.join("egresswall/trust")
}

impl Trust {
    /// Compares the very bytes in `sources` with what was accepted.
    pub fn of(sources: &Sources) -> Result<Self, Error> {
        let path = record_path(sources)?;
        let unreadable = |cause: String| {
            Problem::new(
                format!("cannot use the trust record {}: {cause}", printable_path(&path)),
                "Delete it, review the policy, and run `egresswall trust`.",
            )
        };
        let record = match read(&path) {
            Ok(record) => record,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::Unknown),
            Err(error) => return Err(unreadable(error.to_string()).into()),
        };
        match record.version {
            VERSION if record.sha256 == content_hash(sources) => Ok(Self::Trusted),
            VERSION => Ok(Self::Changed),
            other => Err(unreadable(format!("its format is version {other}")).into()),
        }
    }

    /// Accepts the content in `sources`, in place of any that was accepted before.
    pub fn grant(sources: &Sources) -> Result<(), Error> {
        let path = record_path(sources)?;
        let record = Record {
            version: VERSION,
            policy: top(sources)?.to_string_lossy().into_owned(),
            sha256: content_hash(sources),
        };
        write(&path, &record).map_err(|error| {
            Problem::new(
                format!("cannot write to {}: {error}", printable_path(&trust_store())),
                "Run `egresswall trust` outside any sandbox, as a user who can write there.",
            )
            .into()
        })
    }

    pub(super) fn require(sources: &Sources) -> Result<(), Error> {
        let state = match Self::of(sources)? {
            Self::Trusted => return Ok(()),
            Self::Changed => "or a file that it includes has changed since it was trusted",
            Self::Unknown => "is not trusted yet",
        };
        let files: Vec<_> = sources.texts().map(|(label, _)| label).collect();
        Err(Problem::new(
            format!("{} {state}", printable_path(top(sources)?)),
            format!(
                "A cloned repository or an agent may have written it. Read {}, then run \
                 `egresswall trust`.",
                files.join(" and ")
            ),
        )
        .into())
    }
}

/// Where the policy was found, and not where a link there leads: trust in one project must not
/// pass to another that links to its file.
fn top(sources: &Sources) -> Result<&Path, Problem> {
    let top = sources.paths.first().map(Path::new);
    top.ok_or_else(|| Problem::new("only a regular file can be trusted", "Name one."))
}

fn record_path(sources: &Sources) -> Result<PathBuf, Problem> {
    let (store, policy) = (trust_store(), top(sources)?);
    let project = policy.parent().unwrap_or(policy);
    let inside = |path: &Path| {
        (path.ancestors())
            .any(|above| above.canonicalize().is_ok_and(|real| real.starts_with(project)))
    };
    // A project could otherwise bring its own records. A policy for the whole home is no project.
    if inside(&store) && !directory_in("HOME").is_some_and(|home| inside(&home)) {
        return Err(Problem::new(
            format!("the trust store {} is inside the project", printable_path(&store)),
            "Unset XDG_STATE_HOME, or point it outside the project.",
        ));
    }
    Ok(store.join(hash([policy.as_os_str().as_bytes()]) + ".json"))
}

fn content_hash(sources: &Sources) -> String {
    hash((sources.files.iter()).flat_map(|file| [file.real.as_bytes(), file.text.as_bytes()]))
}

fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_be_bytes());
        hasher.update(part);
    }
    data_encoding::HEXLOWER.encode(&hasher.finalize())
}

fn read(path: &Path) -> io::Result<Record> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let owners = [0, rustix::process::geteuid().as_raw()];
    if !owners.contains(&metadata.uid()) || metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user can write to it"));
    }
    let reader = io::BufReader::new(file.take(LARGEST_RECORD));
    Ok(serde_json::from_reader(reader)?)
}

fn write(path: &Path, record: &Record) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(trust_store())?;
    let mut draft = tempfile::NamedTempFile::new_in(trust_store())?;
    draft.write_all((serde_json::to_string(record)? + "\n").as_bytes())?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}
