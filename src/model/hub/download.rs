//! The download of one file into the cache.
//!
//! Bytes are appended to `<blob>.incomplete`, under the blob's lock, and a later run goes on from
//! there. The file gets its name and its link only when it has passed every check.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::cache::{self, Cache};
use super::checksum::{Checker, hex};
use super::failure::{Failure, retrying};
use super::http::Answer;
use super::remote::{Description, Remote};
use super::snapshot;
use crate::model::error::Result;
use crate::model::formats::weights_file::{self, Contents};
use crate::model::formats::{files, gguf};

/// The first request for a header. Each further one doubles what has arrived.
const FIRST_HEADER_BYTES: u64 = 512 << 10;
/// The hub's CDN refuses to send more than 50 GB in one answer.
const MAX_REQUEST_BYTES: u64 = 16 << 30;
const WHOLE_FILE: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Text,
    Weights,
}

pub(super) struct Download<'a> {
    remote: &'a Remote,
    cache: &'a Cache,
    file: Description,
    kind: Kind,
    blob: String,
    /// If the description has none, a later answer gives it.
    size: Cell<Option<u64>>,
    /// Whether the blob is known to be in the cache, and sound.
    is_stored: Cell<bool>,
    /// Whether the partial file has bytes from an earlier run, which may be damaged.
    is_resumed: Cell<bool>,
}

/// The start of a file, open for more.
struct Partial {
    path: PathBuf,
    file: File,
    len: u64,
}

/// Told the length of the partial file each time that it grows.
type OnGrowth<'a> = &'a mut dyn FnMut(u64) -> Result<(), Failure>;

impl<'a> Download<'a> {
    pub(super) fn new(remote: &'a Remote, cache: &'a Cache, file: Description, kind: Kind) -> Self {
        // An opaque ETag tells only the versions of one file apart, so it cannot name a blob alone.
        let blob = file.checksum.clone().unwrap_or_else(|| {
            let identity = [&*file.commit, &file.name, &file.etag].join("\n");
            format!("unchecked-{}", hex(&Sha256::digest(identity)))
        });
        Self {
            size: Cell::new(file.size),
            is_stored: Cell::new(false),
            is_resumed: Cell::new(partial_path(cache, &blob).exists()),
            remote,
            cache,
            file,
            kind,
            blob,
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.file.name
    }

    pub(super) fn size(&self) -> Option<u64> {
        self.size.get()
    }

    pub(super) fn is_resumed(&self) -> bool {
        self.is_resumed.get()
    }

    /// Fetches a file of weights as far as the end of its header, or a little further.
    pub(super) fn header(&self) -> Result<Option<Contents>> {
        let ends_in_header = match gguf::names::stem(self.name()) {
            Some(_) => gguf::ends_in_header,
            None => weights_file::ends_in_header,
        };
        let start = self.unless_stored(|mut partial| {
            let mut start = Vec::new();
            let mut wanted = FIRST_HEADER_BYTES;
            loop {
                self.extend(&mut partial, wanted, &mut |_| Ok(()))?;
                start.clear();
                File::open(&partial.path)
                    .and_then(|file| file.take(wanted).read_to_end(&mut start))
                    .map_err(Failure::in_cache(&partial.path))?;
                if (start.len() as u64) < wanted || !ends_in_header(&start) {
                    return Ok(start);
                }
                wanted *= 2;
            }
        })?;
        let file_len = self.size().map(|size| size as usize);
        match start {
            Some(start) => Ok(Some(Contents::Header { start, file_len })),
            None => Contents::map(&self.cache.blob(&self.blob)),
        }
    }

    /// Fetches the rest, and links the file into its snapshot. `progress` gets its bytes so far.
    pub(super) fn finish(&self, progress: &dyn Fn(u64)) -> Result<()> {
        self.unless_stored(|mut partial| {
            let path = partial.path.clone();
            let in_cache = Failure::in_cache(&path);
            let mut checker = self.checker(&path)?;
            let mut on_growth = |len| {
                progress(len);
                checker.follow(len).map_err(&in_cache)
            };
            on_growth(partial.len)?;
            self.extend(&mut partial, WHOLE_FILE, &mut on_growth)?;
            self.check(&path, checker)?;
            // Or a power cut could leave a file with its name and without its bytes.
            partial.file.sync_all().map_err(&in_cache)?;
            fs::rename(&path, self.cache.blob(&self.blob)).map_err(&in_cache)
        })?;
        let snapshot = self.cache.snapshot(&self.file.commit);
        (self.cache.link(&snapshot, self.name(), &self.blob))
            .map_err(|failure| failure.explain(&self.remote.id, self.name()))
    }

    /// Removes what has arrived.
    pub(super) fn discard(&self) -> Result<()> {
        self.is_resumed.set(false);
        self.unless_stored(|partial| remove(&partial.path))?;
        Ok(())
    }

    /// Runs `job` on the partial file, under the lock. Gives `None` if the blob is there already.
    ///
    /// A partial file that turns out damaged is removed. If an earlier run had a hand in it, the
    /// hub may be sound, so `job` runs once more.
    fn unless_stored<T>(&self, job: impl Fn(Partial) -> Result<T, Failure>) -> Result<Option<T>> {
        let locked = || {
            self.check_size(self.size().unwrap_or(0))?;
            let _lock = self.cache.lock(&self.blob)?;
            let blob = self.cache.blob(&self.blob);
            if self.is_stored.get()
                || self
                    .checker(&blob)
                    .and_then(|it| self.check(&blob, it))
                    .is_ok()
            {
                self.is_stored.set(true);
                return Ok(None);
            }
            let path = partial_path(self.cache, &self.blob);
            loop {
                match Partial::open(&path).and_then(&job) {
                    Err(damage @ Failure::Damaged(_)) => {
                        remove(&path)?;
                        self.size.set(self.file.size);
                        if !self.is_resumed.replace(false) {
                            return Err(damage);
                        }
                    }
                    outcome => return outcome.map(Some),
                }
            }
        };
        locked().map_err(|failure: Failure| failure.explain(&self.remote.id, self.name()))
    }

    /// Fetches until the partial file has `wanted` bytes, or all that there are.
    fn extend(&self, partial: &mut Partial, wanted: u64, on: OnGrowth) -> Result<(), Failure> {
        while partial.len < wanted.min(self.size().unwrap_or(WHOLE_FILE)) {
            let before = partial.len;
            retrying(|| match self.request(partial, wanted, on) {
                // While each connection brings something, there is no limit to their number.
                Err(Failure::Connection(_) | Failure::Silence(_)) if partial.len > before => Ok(()),
                outcome => outcome,
            })?;
        }
        self.check_size(partial.len)
    }

    /// Makes one request, which lengthens the partial file, or finds its end, or fails.
    fn request(&self, partial: &mut Partial, wanted: u64, on: OnGrowth) -> Result<(), Failure> {
        let before = partial.len;
        let range = range(before, wanted, self.size());
        let answer = match self.remote.get(&self.file, range.as_deref()) {
            Err(Failure::Status { status: 416, .. }) => {
                return Err(Failure::Damaged(format!("it has no byte {before}")));
            }
            answer => answer?,
        };
        // A server that ignores the range sends again what is here already.
        let mut repeated_bytes = before - self.start_of(&answer, before)?;
        answer.read(|piece| {
            let repeated = repeated_bytes.min(piece.len() as u64);
            repeated_bytes -= repeated;
            let new = &piece[repeated as usize..];
            self.check_size(partial.len + new.len() as u64)?;
            (partial.file.write_all(new)).map_err(Failure::in_cache(&partial.path))?;
            partial.len += new.len() as u64;
            on(partial.len)?;
            Ok(partial.len < wanted)
        })?;
        match self.size() {
            None if partial.len < wanted => self.size.set(Some(partial.len - repeated_bytes)),
            Some(size) if partial.len == before && before < size => {
                let problem = format!("only {before} of its {size} bytes arrived");
                return Err(Failure::Connection(problem));
            }
            _ => {}
        }
        Ok(())
    }

    /// Where in the file an answer starts, which is at `offset` or before. Notes the file's size.
    fn start_of(&self, answer: &Answer, offset: u64) -> Result<u64, Failure> {
        let number = |text: &str| text.parse::<u64>().ok();
        let of_range = || {
            let range = answer.header("Content-Range")?.strip_prefix("bytes ")?;
            let start = number(range.split_once('-')?.0).filter(|&start| start <= offset)?;
            let size = number(range.split_once('/')?.1).or(self.size())?;
            Some((start, Some(size)))
        };
        let (start, size) = match answer.status() {
            206 => of_range()
                .ok_or_else(|| Failure::BadAnswer("another range of it was sent".into()))?,
            _ => (0, answer.header("Content-Length").and_then(number)),
        };
        match (self.size(), size) {
            (Some(described), Some(size)) if size != described => {
                let problem = format!("it was described as {described} bytes and sent as {size}");
                return Err(Failure::BadAnswer(problem));
            }
            (described, size) => self.size.set(described.or(size)),
        }
        Ok(start)
    }

    /// Refuses a length past the file's size, or past what would ever be read of a text.
    fn check_size(&self, len: u64) -> Result<(), Failure> {
        let limit = match (self.kind, self.name()) {
            (Kind::Weights, _) => WHOLE_FILE,
            (Kind::Text, files::TOKENIZER) => files::MAX_TOKENIZER_BYTES,
            (Kind::Text, _) => files::MAX_SETTINGS_BYTES,
        };
        let problem = match self.size() {
            Some(size) if len > size => format!("more than its {size} bytes arrived"),
            _ if len > limit => format!("it is past the limit of {} MiB", limit >> 20),
            _ => return Ok(()),
        };
        Err(Failure::Damaged(problem))
    }

    fn checker(&self, path: &Path) -> Result<Checker<'_>, Failure> {
        Checker::new(path, self.file.checksum.as_deref()).map_err(Failure::in_cache(path))
    }

    /// Checks a finished file against all that is known of it.
    fn check(&self, path: &Path, checker: Checker) -> Result<(), Failure> {
        let in_cache = Failure::in_cache(path);
        let len = fs::metadata(path).map_err(&in_cache)?.len();
        let problem = if self.size().is_some_and(|size| size != len) {
            "it does not have the size that the hub gives"
        } else if !checker.matches(len).map_err(&in_cache)? {
            "it does not have the checksum that the hub gives"
        } else if self.kind == Kind::Weights && !snapshot::is_whole(self.name(), path) {
            "it does not have the size that its header gives"
        } else {
            return Ok(());
        };
        Err(Failure::Damaged(problem.into()))
    }
}

impl Partial {
    fn open(path: &Path) -> Result<Self, Failure> {
        let file = cache::open_or_create(path)?;
        let len = file.metadata().map_err(Failure::in_cache(path))?.len();
        let path = path.into();
        Ok(Self { path, file, len })
    }
}

fn partial_path(cache: &Cache, blob: &str) -> PathBuf {
    cache.blob(&format!("{blob}.incomplete"))
}

fn remove(path: &Path) -> Result<(), Failure> {
    fs::remove_file(path).map_err(Failure::in_cache(path))
}

/// The `Range` header for the bytes from `start` up to `wanted`, unless they are the whole file.
fn range(start: u64, wanted: u64, size: Option<u64>) -> Option<String> {
    let end = match size {
        Some(_) => wanted.min(start + MAX_REQUEST_BYTES),
        None => wanted,
    };
    match end < size.unwrap_or(WHOLE_FILE) {
        true => Some(format!("bytes={start}-{}", end - 1)),
        false => (start > 0).then(|| format!("bytes={start}-")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_huge_file_is_asked_for_in_ranges() {
        let next = |start| range(start, WHOLE_FILE, Some(60 << 30)).unwrap();

        assert_eq!(next(0), "bytes=0-17179869183");
        assert_eq!(next(48 << 30), "bytes=51539607552-");
    }
}
