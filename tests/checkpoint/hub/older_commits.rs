//! Models that were cached before their repository's last commit.

use std::fs;

use super::{OFFLINE, User};
use crate::fixture::{Scratch, assert_refused};
use crate::gguf::edit::{Edited, LLAMA, QWEN2};
use crate::mock_hub::{COMMIT, Fault};

const NEWER: &str = "fedcba9876543210fedcba9876543210fedcba98";
const REFS: &str = "hub/models--tiny--m/refs";

/// A repository with safetensors weights and two GGUF types.
fn served() -> (User, Scratch) {
    let folder = Scratch::of("llama")
        .write("m-Q4_0.gguf", Edited::of(LLAMA).0)
        .write("m-Q4_K_M.gguf", Edited::of(QWEN2).0);
    let user = User::of_full_hub();
    user.hub.serve(folder.path());
    (user, folder)
}

fn main_commit(user: &User) -> String {
    fs::read_to_string(user.path(REFS).join("main")).unwrap()
}

#[test]
fn a_model_of_an_older_commit_is_found_with_no_network_call() {
    for id in ["tiny/m:Q4_0", "tiny/m"] {
        let (user, _folder) = served();
        let older = user.locate(id).unwrap().dir;
        user.hub.set_header("X-Repo-Commit", NEWER);
        user.locate("tiny/m:Q4_K_M").unwrap();
        assert_eq!(main_commit(&user), NEWER);
        user.hub.take_requests();

        for variables in [OFFLINE, &[]] {
            assert_eq!(user.locate_with(id, variables).unwrap().dir, older);
        }
        assert!(user.hub.take_requests().is_empty());
    }
}

#[test]
fn a_download_that_fails_leaves_main_where_it_was() {
    let (user, _folder) = served();
    user.locate("tiny/m:Q4_0").unwrap();
    user.hub.set_header("X-Repo-Commit", NEWER);
    user.hub.set(Fault::ErrorPage("model.safetensors".into()));

    assert_refused(user.locate("tiny/m"), &["cannot download"]);
    assert_eq!(main_commit(&user), COMMIT);
}

#[test]
fn the_snapshot_of_another_branch_is_not_taken_for_main() {
    let (user, _folder) = served();
    user.locate("tiny/m:Q4_0").unwrap();
    fs::create_dir_all(user.path(REFS).join("refs/pr")).unwrap();
    fs::write(user.path(REFS).join("refs/pr/1"), COMMIT).unwrap();
    fs::write(user.path(REFS).join("main"), NEWER).unwrap();

    assert_refused(user.locate_with("tiny/m:Q4_0", OFFLINE), &["not wholly"]);
}
