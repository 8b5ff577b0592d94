//! `locate` against a mock hub.
//!
//! It reads the environment, which threads share, so each call runs in a process of its own.

mod environment;
mod gguf;
mod headers;
mod mirrors;
mod older_commits;
mod resuming;

use std::cell::RefCell;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use hipgraph::model::{Checkpoint, locate};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::fixture::{self, Scratch, a_shard, assert_refused};
use crate::mock_hub::{Etag, Fault, MockHub, TOKEN};

/// Makes the test named by `CHILD_TEST` call `locate` on this variable's value and exit.
const CHILD_ID: &str = "HIPGRAPH_TEST_LOCATE";
const CHILD_TEST: &str = "hub::an_existing_folder_is_returned_as_it_is";
const WEIGHTS: &str = "model.safetensors";
const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[derive(Debug, Serialize, Deserialize)]
struct Located {
    dir: PathBuf,
    /// Each report, as done and total bytes.
    progress: Vec<(u64, u64)>,
}

/// A user with an empty cache and a hub of their own.
struct User {
    hub: MockHub,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        Self {
            hub: MockHub::start(),
            home: tempfile::tempdir().unwrap(),
        }
    }

    /// The hub gives checksums and serves ranges, as the real one does.
    fn of_full_hub() -> Self {
        let user = Self::new();
        user.hub.change(|setup| {
            setup.etag = Etag::Checksum;
            setup.has_ranges = true;
        });
        user
    }

    fn locate(&self, id: &str) -> Result<Located, String> {
        self.locate_with(id, &[])
    }

    fn locate_with(&self, id: &str, variables: &[(&str, &str)]) -> Result<Located, String> {
        finish(self.start(id, variables))
    }

    fn start(&self, id: &str, variables: &[(&str, &str)]) -> Child {
        let mut command = self.command(id);
        command.envs(variables.iter().copied()).spawn().unwrap()
    }

    fn command(&self, id: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", CHILD_TEST, "--nocapture"])
            .current_dir(self.home.path())
            .env_clear()
            .env(CHILD_ID, id)
            .env("HOME", self.home.path())
            .env("HF_HOME", self.home.path())
            .env("HF_ENDPOINT", &self.hub.endpoint)
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        command
    }

    fn path(&self, within_home: &str) -> PathBuf {
        self.home.path().join(within_home)
    }

    /// The files that were asked for since the last look at the requests.
    fn downloads(&self) -> Vec<String> {
        let requests = self.hub.take_requests().into_iter();
        let downloads = requests.filter(|it| it.method == "GET");
        downloads.map(|it| it.file).collect()
    }

    /// The bytes that were sent of files with this ending, since the last look at the requests.
    fn sent_bytes(&self, ending: &str) -> usize {
        let requests = self.hub.take_requests().into_iter();
        let of_files = requests.filter(|it| it.file.ends_with(ending));
        of_files.map(|it| it.sent_bytes).sum()
    }

    /// The size of everything in the cache.
    fn kept_bytes(&self) -> usize {
        let entries = WalkDir::new(self.path("hub")).into_iter().flatten();
        let files = entries.filter(|it| it.file_type().is_file());
        files.map(|it| it.metadata().unwrap().len() as usize).sum()
    }
}

fn finish(child: Child) -> Result<Located, String> {
    let output = child.wait_with_output().unwrap();
    serde_json::from_slice(&output.stderr).unwrap_or_else(|_| panic!("{output:?}"))
}

fn locate_for_parent(id: &str) -> ! {
    // A hang fails its test.
    thread::spawn(|| {
        thread::sleep(Duration::from_secs(60));
        process::exit(1)
    });
    let progress = RefCell::new(Vec::new());
    let outcome = locate(id, |now| {
        progress
            .borrow_mut()
            .push((now.done_bytes, now.total_bytes))
    })
    .map(|dir| Located {
        dir,
        progress: progress.take(),
    })
    .map_err(|error| error.to_string());
    eprint!("{}", json!(outcome));
    process::exit(0)
}

#[track_caller]
fn assert_same_file(located: &Located, name: &str, file: &str) {
    assert!(
        fs::read(located.dir.join(file)).unwrap()
            == fs::read(fixture::path(name).join(file)).unwrap()
    );
}

#[test]
fn an_existing_folder_is_returned_as_it_is() {
    if let Ok(id) = env::var(CHILD_ID) {
        locate_for_parent(&id);
    }
    let user = User::new();
    fs::create_dir_all(user.home.path().join("tiny/llama")).unwrap();

    assert_eq!(
        user.locate("tiny/llama").unwrap().dir,
        PathBuf::from("tiny/llama")
    );
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn a_missing_path_is_not_sent_to_the_hub() {
    let user = User::new();
    for path in [
        "./llama",
        "../absent-llama",
        "/absent/llama",
        "a/b/c",
        "~/llama",
        "llama",
    ] {
        assert_refused(user.locate(path), &[path, "does not exist"]);
    }
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn only_the_needed_files_are_downloaded_and_the_config_first() {
    let user = User::new();

    let located = user.locate("tiny/qwen2").unwrap();

    assert!(
        located
            .dir
            .starts_with(user.home.path().join("hub/models--tiny--qwen2/snapshots"))
    );
    assert!(Checkpoint::open(&located.dir).unwrap().tokenizer().is_ok());
    let expected = [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "tokenizer.json",
        WEIGHTS,
    ];
    assert_eq!(user.downloads(), expected);
}

#[test]
fn progress_rises_to_the_size_of_the_weights() {
    for name in ["llama", "llama3"] {
        let files = fs::read_dir(fixture::path(name))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let weights = files.filter(|file| file.extension().is_some_and(|end| end == "safetensors"));
        let bytes = weights.map(|file| file.metadata().unwrap().len()).sum();

        let progress = User::new()
            .locate(&format!("tiny/{name}"))
            .unwrap()
            .progress;

        assert!(progress.is_sorted());
        assert!(
            progress
                .iter()
                .all(|&(done, total)| done <= total && total > bytes * 9 / 10)
        );
        assert_eq!(progress.last(), Some(&(bytes, bytes)));
    }
}

#[test]
fn a_cached_model_makes_no_network_call() {
    let user = User::new();
    let bare = Scratch::of("llama3")
        .remove("generation_config.json")
        .remove("tokenizer_config.json");
    user.hub.serve(bare.path());
    let first = user.locate("tiny/bare").unwrap();
    user.hub.take_requests();

    assert_eq!(user.locate("tiny/bare").unwrap().dir, first.dir);
    assert_eq!(
        user.locate_with("tiny/bare", OFFLINE).unwrap().dir,
        first.dir
    );
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let user = User::new();
    let model = Scratch::of("llama").set("model_type", json!("mixtral"));
    user.hub.serve(model.path());

    assert_refused(user.locate("tiny/experts"), &["mixtral"]);
    assert_eq!(user.downloads(), ["config.json"]);
}

#[test]
fn a_model_without_safetensors_says_so() {
    let user = User::new();
    let model = Scratch::of("llama").remove(WEIGHTS);
    user.hub.serve(model.path());

    assert_refused(
        user.locate("tiny/pickled"),
        &["tiny/pickled", "safetensors weights"],
    );
}

#[test]
fn an_unknown_id_is_named() {
    assert_refused(
        User::new().locate("tiny/absent"),
        &["tiny/absent", "spelling"],
    );
}

#[test]
fn a_gated_model_asks_for_a_token_and_takes_it() {
    let user = User::new();
    user.hub.set(Fault::Gated);

    assert_refused(
        user.locate("tiny/llama"),
        &["tiny/llama", "gated", "HF_TOKEN"],
    );
    assert_same_file(
        &user
            .locate_with("tiny/llama", &[("HF_TOKEN", TOKEN)])
            .unwrap(),
        "llama",
        WEIGHTS,
    );
}

#[test]
fn a_hub_that_does_not_answer_is_an_error_and_not_a_hang() {
    let user = User::new();
    user.hub.set(Fault::HangsUp);
    assert_refused(user.locate("tiny/llama"), &[&user.hub.endpoint, "network"]);

    user.hub.set(Fault::Silent);
    assert_refused(
        user.locate_with("tiny/llama", &[("HF_HUB_ETAG_TIMEOUT", "1")]),
        &["nothing for 1 s", "network"],
    );
}

#[test]
fn a_download_that_stalls_ends_at_the_timeout() {
    let user = User::new();
    user.hub.set(Fault::Stalls(WEIGHTS.into()));

    assert_refused(
        user.locate_with("tiny/llama", &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]),
        &[WEIGHTS, "nothing for 1 s", "network"],
    );
}

#[test]
fn an_interrupted_download_is_never_taken_for_a_whole_file() {
    for fault in [Fault::CutsOff, Fault::EndsEarly, Fault::ErrorPage] {
        for (name, file) in [
            ("qwen2", "chat_template.jinja".into()),
            ("llama3", a_shard()),
        ] {
            let (user, id) = (User::new(), format!("tiny/{name}"));
            user.hub.set(fault(file.clone()));
            assert_refused(user.locate(&id), &["cannot download", &file]);
            assert_refused(user.locate_with(&id, OFFLINE), &["not wholly"]);

            user.hub.set(Fault::None);

            assert_same_file(&user.locate(&id).unwrap(), name, &file);
        }
    }
}

#[test]
fn a_partial_snapshot_is_completed() {
    let user = User::new();
    let dir = user.locate("tiny/qwen2").unwrap().dir;
    for file in ["chat_template.jinja", "tokenizer.json", WEIGHTS] {
        fs::remove_file(dir.join(file)).unwrap();

        assert_same_file(&user.locate("tiny/qwen2").unwrap(), "qwen2", file);
    }
}

#[test]
fn cached_weights_that_are_cut_off_are_downloaded_again() {
    let user = User::new();
    let dir = user.locate("tiny/llama").unwrap().dir;
    fs::File::options()
        .write(true)
        .open(dir.join(WEIGHTS))
        .unwrap()
        .set_len(5000)
        .unwrap();
    user.downloads();

    assert_same_file(&user.locate("tiny/llama").unwrap(), "llama", WEIGHTS);
    assert_eq!(user.downloads(), [WEIGHTS]);
}

#[test]
fn a_cache_that_lacks_only_an_optional_file_needs_no_network() {
    let user = User::new();
    let dir = user.locate("tiny/llama").unwrap().dir;
    fs::remove_file(dir.join("generation_config.json")).unwrap();
    user.hub.set(Fault::HangsUp);

    assert_eq!(user.locate("tiny/llama").unwrap().dir, dir);
}
