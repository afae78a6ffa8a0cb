//! An event file of bounded size: its writer, and a reader that follows it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Event;

const MAX_FILE: u64 = 8 << 20;
const LONGEST_LINE: u64 = 1 << 20;

/// Where the events before those in `path` are kept.
pub fn previous(path: &Path) -> PathBuf {
    path.with_extension("1.jsonl")
}

pub struct EventFile {
    path: PathBuf,
    owner: u32,
    file: File,
    length: u64,
    /// It lies among other logs, where people move and delete files.
    is_kept: bool,
    /// The size at which it becomes the previous file, replacing the one before.
    pub longest: u64,
}

impl EventFile {
    /// Starts the file at `path`, or goes on with it. No other user than `owner` can read it.
    pub fn open(path: &Path, owner: u32) -> io::Result<Self> {
        let file = create(path, owner)?;
        let length = whole_lines(&file)?;
        file.set_len(length)?;
        Ok(Self { path: path.to_owned(), owner, file, length, is_kept: false, longest: MAX_FILE })
    }

    /// The same for a log that outlasts its sandboxes. It starts afresh if someone takes it away.
    pub fn open_kept(path: &Path, owner: u32) -> io::Result<Self> {
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(Self { is_kept: true, ..Self::open(path, owner)? })
    }

    fn is_as_we_left_it(&self) -> bool {
        let state = |file: fs::Metadata| (file.dev(), file.ino(), file.len());
        let (there, ours) = (fs::metadata(&self.path).map(state), self.file.metadata().map(state));
        there.is_ok_and(|there| there.2 == self.length && ours.is_ok_and(|ours| ours == there))
    }

    pub(super) fn append(&mut self, event: &Event) -> io::Result<()> {
        if self.is_kept && !self.is_as_we_left_it() {
            *self = Self::open_kept(&self.path, self.owner)?;
        }
        if self.length >= self.longest {
            self.rotate()?;
        }
        let line = event.to_line();
        if let Err(error) = self.file.write_all_at(&line, self.length) {
            // Half a line would spoil the next one too.
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += line.len() as u64;
        Ok(())
    }

    /// Swaps in an empty file, so that the path never goes missing.
    fn rotate(&mut self) -> io::Result<()> {
        let (mut previous, next) = (previous(&self.path), self.path.with_extension("next"));
        if self.is_kept && is_anothers(&previous) {
            let stem = self.path.file_stem().unwrap_or_default().display();
            previous.set_file_name(format!("{stem}~1.jsonl"));
        }
        let file = create(&next, self.owner)?;
        if self.path.exists() {
            fs::remove_file(&previous).ok();
            fs::hard_link(&self.path, &previous)?;
        }
        fs::rename(&next, &self.path)?;
        (self.file, self.length) = (file, 0);
        Ok(())
    }
}

/// `attached-web.1.jsonl` is the previous log of `web`, unless an attachment is named `web.1`.
/// A previous log is never empty.
fn is_anothers(previous: &Path) -> bool {
    let Ok((_, end)) = File::open(previous).and_then(|file| end_of(&file)) else { return false };
    let mut lines = end.rsplit(|&byte| byte == b'\n');
    let last = lines.find_map(|line| serde_json::from_slice::<Event>(line).ok());
    let name = previous.file_stem().and_then(|stem| Some(stem.to_str()?.split_once('-')?.1));
    end.is_empty() || last.is_some_and(|event| Some(&*event.sandbox) == name)
}

fn create(path: &Path, owner: u32) -> io::Result<File> {
    let mut options = File::options();
    let file =
        options.read(true).write(true).create(true).truncate(false).mode(0o400).open(path)?;
    let_read(&file, owner).map(|()| file)
}

/// Lets one more user read a file. Giving it to them would let them fill our disk through it.
pub fn let_read(file: &File, user: u32) -> io::Result<()> {
    const NOBODY: u32 = u32::MAX;
    if user == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    // A version, then a tag, permissions and id for the owner, the user, the group, the mask and the rest.
    let entries =
        [(1_u16, 6_u16, NOBODY), (2, 4, user), (4, 0, NOBODY), (16, 4, NOBODY), (32, 0, NOBODY)];
    let entries = entries.map(|(tag, may, id)| {
        [&tag.to_le_bytes()[..], &may.to_le_bytes(), &id.to_le_bytes()].concat()
    });
    let list = [2_u32.to_le_bytes().to_vec(), entries.concat()].concat();
    Ok(rustix::fs::fsetxattr(
        file,
        "system.posix_acl_access",
        &list,
        rustix::fs::XattrFlags::empty(),
    )?)
}

/// The last lines of a file, and where they start.
fn end_of(file: &File) -> io::Result<(u64, Vec<u8>)> {
    let length = file.metadata()?.len();
    let mut end = vec![0; length.min(64 << 10) as usize];
    let start = length - end.len() as u64;
    file.read_exact_at(&mut end, start).map(|()| (start, end))
}

/// The length of a file without the half line that a crash may have left.
fn whole_lines(file: &File) -> io::Result<u64> {
    let (start, end) = end_of(file)?;
    Ok(start + end.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last as u64 + 1))
}

/// Reads every event that is still kept, and then the new ones.
pub struct Tail {
    path: PathBuf,
    file: BufReader<File>,
    /// The start of a line whose end has not been written yet.
    line: Vec<u8>,
}

impl Tail {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(previous(path)).or_else(|_| File::open(path))?;
        Ok(Self { path: path.to_owned(), file: BufReader::new(file), line: Vec::new() })
    }

    /// The next event, if there is one yet.
    pub fn read(&mut self) -> io::Result<Option<Event>> {
        let mut successor = None;
        loop {
            let room = LONGEST_LINE.checked_sub(self.line.len() as u64).filter(|&room| room != 0);
            let room =
                room.ok_or_else(|| io::Error::other("a line of the event file is over 1 MiB"))?;
            (&mut self.file).take(room).read_until(b'\n', &mut self.line)?;
            if self.line.ends_with(b"\n") {
                return Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line))?));
            }
            // A file can grow between its end being read and its successor being seen.
            match successor.take() {
                Some(file) => (self.file, self.line) = (BufReader::new(file), Vec::new()),
                None => match self.successor()? {
                    None => return Ok(None),
                    file => successor = file,
                },
            }
        }
    }

    /// Whether the sandbox has gone, and its file with it.
    pub fn has_ended(&self) -> bool {
        !self.path.exists()
    }

    fn successor(&self) -> io::Result<Option<File>> {
        let ours = self.file.get_ref().metadata()?.ino();
        let other = |path: &Path| {
            File::open(path).ok().filter(|file| file.metadata().is_ok_and(|its| its.ino() != ours))
        };
        Ok(other(&self.path).map(|current| other(&previous(&self.path)).unwrap_or(current)))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn open(path: &Path) -> EventFile {
        EventFile::open(path, rustix::process::geteuid().as_raw()).unwrap()
    }

    fn counts(tail: &mut Tail) -> Vec<u64> {
        std::iter::from_fn(|| tail.read().unwrap()).map(|event| event.count).collect()
    }

    #[test]
    fn a_reader_follows_the_file_through_rotations() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("events.jsonl");
        let mut file = open(&path);
        let mut early = Tail::open(&path).unwrap();
        assert_eq!(counts(&mut early), [0; 0]);
        for count in 1..=3 {
            file.append(&Event::allowed(None).count(count)).unwrap();
            file.length = MAX_FILE;
        }
        assert_eq!(counts(&mut early), [1, 2, 3]);
        assert_eq!(counts(&mut Tail::open(&path).unwrap()), [2, 3]);
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }

    #[test]
    fn a_file_that_was_deleted_is_back_after_its_next_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("events.jsonl");
        let mut file = open(&path);
        fs::remove_file(&path).unwrap();
        file.length = MAX_FILE;
        file.append(&Event::allowed(None).count(1)).unwrap();
        assert_eq!(counts(&mut Tail::open(&path).unwrap()), [1]);
    }

    #[test]
    fn half_a_line_from_a_crash_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("events.jsonl");
        let mut file = open(&path);
        file.append(&Event::allowed(None).count(1)).unwrap();
        io::Seek::seek(&mut file.file, io::SeekFrom::End(0)).unwrap();
        file.file.write_all(b"{\"v\":1,\"ti").unwrap();
        fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        open(&path).append(&Event::allowed(None).count(2)).unwrap();
        assert_eq!(counts(&mut Tail::open(&path).unwrap()), [1, 2]);
    }
}
