//! Downloads that are interrupted, or that share the cache with another process.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use super::{User, WEIGHTS, assert_same_file, finish};
use crate::fixture::{self, Scratch, assert_refused};
use crate::mock_hub::{Fault, sha256};

const ID: &str = "tiny/llama";
const SHORT_TIMEOUT: &[(&str, &str)] = &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")];

fn weights() -> Vec<u8> {
    fs::read(fixture::path("llama").join(WEIGHTS)).unwrap()
}

/// The path of the weights' blob in `folder`, which is made.
fn named_in(user: &User, folder: &str) -> PathBuf {
    fs::create_dir_all(user.path(folder)).unwrap();
    user.path(folder).join(sha256(&weights()))
}

fn blob(user: &User) -> PathBuf {
    named_in(user, "hub/models--tiny--llama/blobs")
}

fn partial(user: &User) -> PathBuf {
    blob(user).with_extension("incomplete")
}

#[test]
fn a_download_that_is_killed_goes_on_from_there() {
    let size = weights().len();
    for (has_ranges, rest) in [(true, size - size / 2), (false, size)] {
        let user = User::of_full_hub();
        user.hub.change(|setup| setup.has_ranges = has_ranges);
        user.hub.set(Fault::Stalls(WEIGHTS.into()));
        let partial = partial(&user);
        let mut child = user.start(ID, &[]);
        let deadline = Instant::now() + Duration::from_secs(20);
        let has_half = || fs::read(&partial).is_ok_and(|it| it.len() == size / 2);
        while !has_half() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        user.hub.set(Fault::None);
        user.hub.take_requests();

        assert_same_file(&user.locate(ID).unwrap(), "llama", WEIGHTS);
        assert_eq!(user.sent_bytes(WEIGHTS), rest);
        assert!(!partial.exists());
    }
}

#[test]
fn a_connection_that_keeps_dropping_is_taken_up_each_time() {
    let user = User::of_full_hub();
    user.hub.set(Fault::DropsAfter(20_000));

    let located = user.locate(ID).unwrap();

    assert_same_file(&located, "llama", WEIGHTS);
    assert_eq!(user.sent_bytes(WEIGHTS), weights().len());
    assert!(located.progress.is_sorted());
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let user = User::new();
    user.hub.set(Fault::Busy(100));
    assert_refused(user.locate(ID), &["503"]);

    user.hub.set(Fault::Busy(2));
    assert_same_file(&user.locate(ID).unwrap(), "llama", WEIGHTS);
}

#[test]
fn a_slow_download_may_take_longer_than_the_timeout() {
    let user = User::new();
    user.hub.set(Fault::Trickles(WEIGHTS.into()));

    user.locate_with(ID, SHORT_TIMEOUT).unwrap();

    assert_eq!(user.sent_bytes(WEIGHTS), weights().len());
}

#[test]
fn a_partial_file_that_is_damaged_or_too_long_is_replaced() {
    let whole = weights();
    let damaged = |at: usize, len: usize| {
        let mut start = whole[..len].to_vec();
        start[at] ^= 1;
        start
    };
    for contents in [
        damaged(8, whole.len() / 2),
        damaged(whole.len() / 3, whole.len() / 2),
        damaged(whole.len() / 3, whole.len()),
        whole.repeat(2),
    ] {
        let user = User::of_full_hub();
        fs::write(partial(&user), contents).unwrap();

        assert_same_file(&user.locate(ID).unwrap(), "llama", WEIGHTS);
    }
}

#[test]
fn a_file_that_changed_meanwhile_is_not_joined_to_its_old_start() {
    let changed = Scratch::of("llama").edit_tensors(|tensors| {
        tensors.values_mut().for_each(|(_, _, data)| data[0] ^= 1);
    });
    for user in [User::of_full_hub(), User::new()] {
        user.hub.change(|setup| setup.has_ranges = true);
        user.hub.set(Fault::CutsOff(WEIGHTS.into()));
        assert_refused(user.locate(ID), &[WEIGHTS]);
        user.hub.set(Fault::None);
        user.hub.serve(changed.path());
        user.hub.set_header("X-Repo-Commit", &"b".repeat(40));

        let fetched = fs::read(user.locate(ID).unwrap().dir.join(WEIGHTS));

        assert!(fetched.unwrap() == fs::read(changed.file(WEIGHTS)).unwrap());
    }
}

#[test]
fn a_damaged_blob_is_not_linked() {
    let user = User::of_full_hub();
    let mut damaged = weights();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(blob(&user), damaged).unwrap();

    assert_same_file(&user.locate(ID).unwrap(), "llama", WEIGHTS);
}

#[test]
fn a_full_disk_is_named() {
    let user = User::of_full_hub();
    symlink("/dev/full", partial(&user)).unwrap();

    assert_refused(user.locate(ID), &[WEIGHTS, "No space left", "HF_HOME"]);
}

#[test]
fn processes_that_start_together_fetch_each_byte_once() {
    let user = User::of_full_hub();
    user.hub.set(Fault::Trickles(WEIGHTS.into()));

    for child in [(); 3].map(|()| user.start(ID, &[])) {
        assert_same_file(&finish(child).unwrap(), "llama", WEIGHTS);
    }
    assert_eq!(user.sent_bytes(WEIGHTS), weights().len());
}

#[test]
fn a_download_waits_for_pythons_lock_and_takes_its_blob() {
    let user = User::of_full_hub();
    let lock = named_in(&user, "hub/.locks/models--tiny--llama").with_extension("lock");
    let lock = File::create(lock).unwrap();
    lock.lock().unwrap();

    let child = user.start(ID, SHORT_TIMEOUT);
    thread::sleep(Duration::from_secs(2));
    fs::write(blob(&user), weights()).unwrap();
    lock.unlock().unwrap();

    assert_same_file(&finish(child).unwrap(), "llama", WEIGHTS);
    assert_eq!(user.sent_bytes(WEIGHTS), 0);
}
