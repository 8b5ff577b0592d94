//! Choosing and fetching one GGUF model of a repository.

use std::fs;

use hipgraph::model::Checkpoint;

use super::{OFFLINE, User};
use crate::fixture::{self, Scratch, assert_refused};
use crate::gguf::edit::{Edited, LLAMA};
use crate::gguf::part;
use crate::mock_hub::{Fault, TOKEN};

const MODELS: [&str; 5] = [
    "m-BF16.gguf",
    "m-F16.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m.q8_0.gguf",
];

/// A user whose hub has `folder` and these further GGUF files under every id.
fn served(mut folder: Scratch, names: &[&str]) -> (User, Scratch) {
    for name in names {
        folder = folder.write(name, Edited::of(LLAMA).0);
    }
    let user = User::new();
    user.hub.serve(folder.path());
    (user, folder)
}

/// [`MODELS`], a vision projector, and a split Q4_K_M in a folder of its own.
fn several() -> (User, Scratch) {
    let (user, folder) = served(Scratch::of("gguf/llama3"), &MODELS);
    fs::create_dir(folder.file("large")).unwrap();
    for name in [1, 2, 3].map(part) {
        fs::rename(folder.file(&name), folder.file("large").join(name)).unwrap();
    }
    (user, folder.write("mmproj-F16.gguf", ""))
}

#[test]
fn an_existing_file_is_returned_as_it_is() {
    let path = fixture::path("gguf").join(LLAMA);
    assert_eq!(
        User::new().locate(path.to_str().unwrap()).unwrap().dir,
        path
    );
}

#[test]
fn a_type_or_a_name_fetches_only_its_own_file() {
    let (user, _folder) = several();
    for (choice, file) in ["M-bf16.gguf", "F16", "q6_k", "Q6_K_L", "Q8_0"]
        .iter()
        .zip(MODELS)
    {
        let located = user.locate(&format!("tiny/many:{choice}")).unwrap();

        assert!(located.dir.ends_with(file), "{choice} gave {located:?}");
        assert_eq!(user.downloads(), [file]);
        assert_eq!(Checkpoint::open(located.dir).unwrap().config().heads, 6);
    }
}

#[test]
fn a_split_model_in_a_folder_is_fetched_whole_with_one_progress() {
    let (user, folder) = several();
    let parts = [1, 2, 3].map(|number| format!("large/{}", part(number)));
    let size = |name: &String| folder.file(name).metadata().unwrap().len();
    let bytes = parts.iter().map(size).sum();

    let located = user.locate("tiny/many:Q4_K_M").unwrap();

    assert_eq!(user.downloads(), parts);
    assert!(located.progress.is_sorted());
    assert_eq!(located.progress.last(), Some(&(bytes, bytes)));
    assert_eq!(Checkpoint::open(located.dir).unwrap().config().heads, 4);
}

#[test]
fn a_choice_that_leaves_several_models_or_none_lists_them() {
    let (user, folder) = several();
    let all = format!("large/{}\n  {}", part(1), MODELS.join("\n  "));
    assert_refused(user.locate("tiny/many"), &["several", "tiny/many:", &all]);
    assert_refused(
        user.locate("tiny/many:Q4_K"),
        &["no GGUF model `Q4_K`", &all],
    );
    let _folder = folder.write("other-Q8_0.gguf", "");
    assert_refused(
        user.locate("tiny/many:Q8_0"),
        &["these:\n  m.q8_0.gguf\n  other-Q8_0.gguf"],
    );
    assert!(user.downloads().is_empty());

    // One of them in the cache does not make it the default.
    user.locate("tiny/many:F16").unwrap();
    assert_refused(user.locate("tiny/many"), &[&all]);
}

#[test]
fn the_only_model_needs_no_choice_even_beside_a_config() {
    let with_config = Scratch::of("llama").remove("model.safetensors");
    for (user, _folder) in [
        served(Scratch::of("gguf/llama"), &[]),
        served(with_config, &["m.gguf"]),
    ] {
        let first = user.locate("tiny/one").unwrap().dir;
        assert_eq!(Checkpoint::open(&first).unwrap().config().heads, 6);
        user.hub.take_requests();

        assert_eq!(user.locate("tiny/one").unwrap().dir, first);
        assert!(user.hub.take_requests().is_empty());
    }
}

#[test]
fn safetensors_win_unless_a_type_is_chosen() {
    let (user, _folder) = served(Scratch::of("llama"), &["m-Q4_0.gguf"]);
    assert!(user.locate("tiny/both:Q4_0").unwrap().dir.is_file());
    assert!(user.locate("tiny/both").unwrap().dir.is_dir());
    assert!(user.locate("tiny/both:Q4_0").unwrap().dir.is_file());
}

#[test]
fn a_cached_choice_makes_no_network_call() {
    let (user, _folder) = several();
    let first = user.locate("tiny/many:Q4_K_M").unwrap().dir;
    user.hub.take_requests();

    for variables in [&[], OFFLINE] {
        let again = user.locate_with("tiny/many:q4_k_m", variables);
        assert_eq!(again.unwrap().dir, first);
    }
    assert_refused(
        user.locate_with("tiny/many:F16", OFFLINE),
        &["tiny/many:F16", "HF_HUB_OFFLINE"],
    );
    assert!(user.hub.take_requests().is_empty());
}

#[test]
fn only_a_part_that_is_cut_off_is_downloaded_again() {
    let (user, _folder) = several();
    let first = user.locate("tiny/many:Q4_K_M").unwrap().dir;
    let second = fs::File::options()
        .write(true)
        .open(first.with_file_name(part(2)));
    second.unwrap().set_len(5000).unwrap();
    user.downloads();

    assert!(Checkpoint::open(user.locate("tiny/many:Q4_K_M").unwrap().dir).is_ok());
    assert_eq!(user.downloads(), [format!("large/{}", part(2))]);
}

#[test]
fn a_choice_that_cannot_be_served_says_why() {
    let (user, folder) = several();
    let last = format!("large/{}", part(3));
    let _folder = folder.remove(&last);
    assert_refused(user.locate("tiny/many:Q4_K_M"), &[&last, "no such file"]);

    user.hub.change(|setup| setup.folder = None);
    assert_refused(
        user.locate("tiny/absent:Q8_0"),
        &["tiny/absent", "spelling"],
    );
    assert_refused(user.locate("tiny/llama:Q8_0"), &["Q8_0", "no GGUF files"]);

    user.hub.set(Fault::Gated);
    assert_refused(user.locate("tiny/gguf:llama-Q4_0"), &["gated", "HF_TOKEN"]);
    let located = user.locate_with("tiny/gguf:llama-Q4_0", &[("HF_TOKEN", TOKEN)]);
    assert!(located.unwrap().dir.ends_with(LLAMA));

    user.hub.set(Fault::Silent);
    assert_refused(
        user.locate_with("tiny/many:F16", &[("HF_HUB_ETAG_TIMEOUT", "1")]),
        &["list of files", "nothing for 1 s"],
    );
}

#[test]
fn a_name_with_signs_that_mean_something_in_a_url_is_fetched() {
    let (user, _folder) = served(Scratch::of("gguf/llama3"), &["m #2-F16.gguf"]);

    let located = user.locate("tiny/signs:F16").unwrap();

    assert_eq!(fs::read(located.dir).unwrap(), Edited::of(LLAMA).0);
}
