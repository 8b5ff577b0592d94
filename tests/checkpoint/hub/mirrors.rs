//! What a mirror may say, and what it is told.

use std::fs;

use serde_json::json;

use super::{OFFLINE, User, WEIGHTS, assert_same_file};
use crate::fixture::{self, Scratch, a_shard, assert_refused};
use crate::mock_hub::{Etag, Fault, MockHub, SIGNATURE, TOKEN};

/// A user whose weights come from a second server.
fn with_cdn() -> (User, MockHub) {
    let user = User::of_full_hub();
    let cdn = MockHub::start();
    let endpoint = cdn.endpoint.clone();
    user.hub.change(|setup| setup.cdn = Some(endpoint));
    (user, cdn)
}

#[test]
fn a_commit_or_an_etag_that_is_a_path_is_refused() {
    for (header, ending) in [("X-Repo-Commit", ""), ("ETag", "/config.json")] {
        for is_absolute in [true, false] {
            let user = User::new();
            let own = user.path("project");
            fs::create_dir(&own).unwrap();
            fs::write(own.join("config.json"), "my own file").unwrap();
            let path = match is_absolute {
                true => own.to_str().unwrap(),
                false => "../../../project",
            };
            user.hub.set_header(header, &format!("{path}{ending}"));

            let located = user.locate("tiny/llama");

            let kept = fs::read_to_string(own.join("config.json")).unwrap();
            assert_eq!(kept, "my own file");
            assert_eq!(fs::read_dir(own).unwrap().count(), 1);
            assert_refused(located, &[header, "HF_ENDPOINT"]);
        }
    }
}

#[test]
fn a_listed_name_that_is_a_path_or_has_control_characters_is_passed_over() {
    let user = User::new();
    user.hub.serve(&fixture::path("gguf/llama"));
    let names = ["../up.gguf", "/top.gguf", "a/../../b.gguf", "\x1b[2J.gguf"];
    user.hub
        .change(|setup| setup.more_names = names.map(String::from).into());

    let located = user.locate("tiny/one").unwrap();

    assert!(located.dir.ends_with("llama-Q4_0.gguf"));
}

#[test]
fn a_shard_outside_the_model_is_not_asked_for() {
    for shard in ["../../../../own.safetensors", ".", "a\nb"] {
        let model = Scratch::of("llama3").edit("model.safetensors.index.json", |index| {
            index["weight_map"]["model.norm.weight"] = json!(shard);
        });
        let user = User::new();
        user.hub.serve(model.path());

        assert_refused(user.locate("tiny/m"), &["inside the model's folder"]);
        assert_eq!(user.sent_bytes(".safetensors"), 0);
    }
}

#[test]
fn a_ref_that_is_a_path_is_not_followed() {
    let user = User::new();
    let dir = user.locate("tiny/llama").unwrap().dir;
    let main = user.path("hub/models--tiny--llama/refs/main");
    fs::write(main, fixture::path("qwen3").to_str().unwrap()).unwrap();

    assert_eq!(user.locate("tiny/llama").unwrap().dir, dir);
}

#[test]
fn a_file_that_fails_its_checksum_is_refused_and_not_kept() {
    for etag in [Etag::Checksum, Etag::WeakChecksum, Etag::Sha1] {
        for (name, file) in [
            ("llama", WEIGHTS.into()),
            ("llama3", a_shard()),
            ("qwen2", "chat_template.jinja".into()),
        ] {
            let user = User::of_full_hub();
            let id = format!("tiny/{name}");
            user.hub.change(|setup| setup.etag = etag);
            user.hub.set(Fault::Damages(file.clone()));

            assert_refused(user.locate(&id), &[&file, "checksum"]);
            assert_refused(user.locate_with(&id, OFFLINE), &["not wholly"]);

            user.hub.set(Fault::None);
            user.downloads();
            assert_same_file(&user.locate(&id).unwrap(), name, &file);
            assert_eq!(user.downloads().iter().filter(|&it| *it == file).count(), 1);
        }
    }
}

#[test]
fn weights_from_a_cdn_are_checked_against_the_hubs_checksum() {
    let (user, cdn) = with_cdn();
    cdn.set(Fault::Damages(WEIGHTS.into()));

    assert_refused(user.locate("tiny/llama"), &[WEIGHTS, "checksum"]);
}

#[test]
fn a_mirror_may_compress_and_have_any_etags_or_none() {
    for etag in [Etag::Opaque, Etag::WeakChecksum, Etag::Sha1, Etag::Absent] {
        for compresses in [false, true] {
            let user = User::new();
            user.hub.change(|setup| {
                setup.etag = etag;
                setup.compresses = compresses;
            });

            let located = user.locate("tiny/llama3").unwrap();

            assert_same_file(&located, "llama3", &a_shard());
            assert_same_file(&located, "llama3", "tokenizer.json");
        }
    }
}

#[test]
fn files_with_the_same_opaque_etag_stay_apart() {
    let user = User::new();
    user.hub.set_header("ETag", "W/\"5f3-ab/c+d\"");

    let located = user.locate("tiny/llama").unwrap();

    assert_same_file(&located, "llama", "config.json");
    assert_same_file(&located, "llama", WEIGHTS);
}

#[test]
fn an_answer_is_read_only_up_to_its_size_or_its_limit() {
    for (id, file, word) in [
        ("tiny/llama", WEIGHTS, "more than"),
        ("tiny/llama", "config.json", "more than"),
        ("tiny/gguf:Q4_0", "", "16 MiB"),
    ] {
        let user = User::new();
        user.hub.set(Fault::NeverEnds(file.into()));

        assert_refused(user.locate(id), &[file, word]);
        assert!(user.kept_bytes() < 100_000);
    }

    let user = User::new();
    user.hub.set_header("X-Linked-Size", "99000000000");
    assert_refused(user.locate("tiny/llama"), &["config.json", "16 MiB"]);
    assert!(user.downloads().is_empty());
}

#[test]
fn the_token_follows_a_redirect_only_within_the_hub() {
    let (user, cdn) = with_cdn();
    user.hub.set(Fault::Gated);
    let moved = format!("{}/moved", user.hub.endpoint);

    let located = user.locate_with(
        "tiny/llama",
        &[("HF_TOKEN", TOKEN), ("HF_ENDPOINT", &moved)],
    );

    assert_same_file(&located.unwrap(), "llama", WEIGHTS);
    let sent = cdn.take_requests().into_iter().map(|it| it.authorization);
    assert_eq!(Vec::from_iter(sent), [None]);
}

#[test]
fn no_message_has_a_token_a_password_or_a_signature() {
    let (user, cdn) = with_cdn();
    let endpoint = user.hub.endpoint.replace("//", "//me:made-up-password@");
    let failure = |variables: &[_]| {
        let message = user.locate_with("tiny/llama", variables).unwrap_err();
        for secret in ["made-up-password", TOKEN, SIGNATURE] {
            assert!(!message.contains(secret), "{message}");
        }
        message
    };
    for fault in [Fault::HangsUp, Fault::ErrorPage(WEIGHTS.into())] {
        cdn.set(fault);
        assert!(failure(&[("HF_ENDPOINT", &endpoint)]).contains(&cdn.endpoint));
    }
    let basic = user.hub.take_requests().remove(0).authorization;
    assert_eq!(basic.unwrap(), "Basic bWU6bWFkZS11cC1wYXNzd29yZA==");

    user.hub.set(Fault::HangsUp);
    assert!(failure(&[("HF_ENDPOINT", &endpoint)]).contains(&user.hub.endpoint));
    let not_http = endpoint.replace("http", "ftp");
    assert!(failure(&[("HF_ENDPOINT", &not_http)]).contains("HF_ENDPOINT"));
    assert!(failure(&[("HF_TOKEN", &format!("{TOKEN}\x01"))]).contains("HF_TOKEN"));
}

#[test]
fn a_redirect_to_itself_or_to_a_file_is_refused() {
    let (user, _cdn) = with_cdn();
    for location in [WEIGHTS, "file:///absent"] {
        user.hub.set_header("Location", location);

        assert_refused(user.locate("tiny/llama"), &[WEIGHTS, "redirect"]);
    }
}
