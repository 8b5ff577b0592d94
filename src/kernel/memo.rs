//! What was found out about some kernels on a card, kept on disk so that it is found out only once.
//!
//! A memo is an entry like those of the kernel cache, in a folder of its own inside that cache.

use std::path::{Path, PathBuf};

use super::cache::{Entry, Storing};

/// The place for the answer to one question about a card. Made by
/// [`Device::memo`](crate::Device::memo).
///
/// Trouble with the disk is no error: the answer is then not there, and has to be found again.
/// Processes can share a cache. Each reads a whole answer, and the last to be kept stays.
#[derive(Clone, Debug)]
pub struct Memo {
    /// `None` if nothing can be kept.
    place: Option<(PathBuf, Vec<String>)>,
}

impl Memo {
    /// `key` holds all that the answer depends on.
    pub(crate) fn new(cache: Option<&Path>, key: Option<Vec<String>>) -> Self {
        let place = cache.map(|it| it.join("memos")).zip(key);
        Self { place }
    }

    /// The answer that was kept, if there is one.
    pub fn recall(&self) -> Option<String> {
        String::from_utf8(self.entry()?.load()?).ok()
    }

    /// Keeps `answer`, in place of any other.
    pub fn keep(&self, answer: &str) {
        let stored = (self.entry()).map(|it| it.store(answer.as_bytes(), Storing::Optional));
        if let Some(Err(error)) = stored {
            tracing::warn!(%error, "cannot write the kernel cache");
        }
    }

    fn entry(&self) -> Option<Entry<'_>> {
        let (folder, key) = self.place.as_ref()?;
        Some(Entry::new(folder, key.iter().map(String::as_str)))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::{Backend, Device, DeviceOptions, Program};

    fn device(cache: Option<&std::path::Path>) -> Device {
        let options = DeviceOptions {
            kernel_cache: cache.map(Into::into),
            ..DeviceOptions::default()
        };
        Device::open_with(Backend::Cpu, 0, &options).unwrap()
    }

    #[test]
    fn an_answer_outlives_its_device_and_serves_only_its_question_and_programs() {
        let folder = tempfile::tempdir().unwrap();
        let memo = |question, program: &Program| {
            device(Some(folder.path())).memo(question, std::slice::from_ref(program))
        };
        let program = Program::new("a").define("N", 1).header("h", "b");
        assert_eq!(memo("fast?", &program).recall(), None);
        memo("fast?", &program).keep("yes");
        assert_eq!(memo("fast?", &program).recall().unwrap(), "yes");
        assert_eq!(memo("right?", &program).recall(), None);
        for other in [
            Program::new("c").define("N", 1).header("h", "b"),
            program.clone().define("N", 2),
            program.clone().header("h", "c"),
            program.clone().option("-O1"),
        ] {
            assert_eq!(memo("fast?", &other).recall(), None, "{other:?}");
        }
    }

    #[test]
    fn a_cache_that_is_missing_damaged_or_unwritable_only_forgets() {
        let folder = tempfile::tempdir().unwrap();
        let memo = device(Some(folder.path())).memo("fast?", &[]);
        memo.keep("yes");
        let mut files = fs::read_dir(folder.path().join("memos")).unwrap();
        let file = files.next().unwrap().unwrap().path();
        fs::write(&file, "yes").unwrap();
        assert_eq!(memo.recall(), None);

        // No folder can be made inside a file.
        for cache in [None, Some(&*file)] {
            let memo = device(cache).memo("fast?", &[]);
            memo.keep("yes");
            assert_eq!(memo.recall(), None);
        }
    }
}
