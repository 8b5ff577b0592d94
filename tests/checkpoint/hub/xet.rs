//! Weights in Xet storage, as most on the hub are.

use std::time::Duration;
use std::{fs, thread};

use super::{User, WEIGHTS, assert_same_file};
use crate::fixture::{a_shard, assert_refused};
use crate::mock_hub::{Fault, TOKEN, XetService};

const NO_XET: (&str, &str) = ("HF_HUB_DISABLE_XET", "1");
const SHORT_TIMEOUT: (&str, &str) = ("HF_HUB_DOWNLOAD_TIMEOUT", "2");

fn user_of(service: XetService) -> User {
    let user = User::new();
    user.hub.use_xet(service);
    user
}

/// How each transfer of weights was made: `XET` or `GET`.
fn transfers(user: &User) -> Vec<String> {
    let requests = user.hub.take_requests();
    let weights = requests.iter().filter(|it| it.ends_with(".safetensors"));
    let methods = weights.filter_map(|request| request.split(' ').next());
    methods.filter(|&it| it != "HEAD").map(Into::into).collect()
}

#[test]
fn weights_come_from_the_xet_service() {
    let user = user_of(XetService::Works);

    assert_same_file(&user.locate("tiny/llama").unwrap(), "llama", WEIGHTS);
    assert_eq!(transfers(&user), ["XET"]);
}

#[test]
fn with_xet_disabled_they_come_over_http_into_the_same_blob() {
    let [with, without] = [XetService::Works; 2].map(user_of);
    let expected = with.locate("tiny/llama").unwrap();

    let located = without.locate_with("tiny/llama", &[NO_XET]).unwrap();

    assert_same_file(&located, "llama", WEIGHTS);
    assert_eq!(transfers(&without), ["GET"]);
    assert_eq!(
        fs::read_link(located.dir.join(WEIGHTS)).ok(),
        fs::read_link(expected.dir.join(WEIGHTS)).ok()
    );
    assert!(located.progress.is_sorted());
    assert_eq!(located.progress.last(), expected.progress.last());
}

#[test]
fn a_mirror_with_no_xet_service_gives_them_over_http() {
    let user = user_of(XetService::Absent);

    assert_same_file(&user.locate("tiny/llama3").unwrap(), "llama3", &a_shard());
}

#[test]
fn a_xet_transfer_that_stalls_is_given_up_for_http() {
    let user = user_of(XetService::Stalls);

    let located = user.locate_with("tiny/llama3", &[SHORT_TIMEOUT]).unwrap();

    assert_same_file(&located, "llama3", &a_shard());
    let transfers = transfers(&user);
    assert_eq!(transfers[0], "XET");
    assert!(transfers.len() > 2 && transfers[1..].iter().all(|it| it == "GET"));
}

#[test]
fn when_http_stalls_too_the_timeout_is_reported() {
    let user = user_of(XetService::Stalls);
    user.hub.set(Fault::Stalls(WEIGHTS.into()));

    assert_refused(
        user.locate_with("tiny/llama", &[SHORT_TIMEOUT]),
        &[WEIGHTS, "nothing for 2 s", "network"],
    );
}

#[test]
fn a_broken_http_download_is_never_taken_for_a_whole_file() {
    let user = user_of(XetService::Absent);
    for fault in [Fault::CutsOff, Fault::EndsEarly, Fault::ErrorPage] {
        user.hub.set(fault(WEIGHTS.into()));
        assert_refused(user.locate("tiny/llama"), &["cannot download", WEIGHTS]);
    }

    user.hub.set(Fault::None);

    assert_same_file(&user.locate("tiny/llama").unwrap(), "llama", WEIGHTS);
}

#[test]
fn an_http_download_waits_for_another_process_and_takes_its_blob() {
    let user = user_of(XetService::Absent);
    let weights = user.locate("tiny/llama").unwrap().dir.join(WEIGHTS);
    let (blob, aside) = (
        weights.canonicalize().unwrap(),
        user.home.path().join("aside"),
    );
    fs::remove_file(weights).unwrap();
    fs::rename(&blob, &aside).unwrap();
    let locks = user.home.path().join("hub/.locks/models--tiny--llama");
    let lock = locks.join(blob.file_name().unwrap()).with_extension("lock");
    let lock = fs::File::create(lock).unwrap();
    lock.lock().unwrap();
    user.hub.take_requests();
    // The other process takes longer than the timeout.
    thread::spawn(move || {
        thread::sleep(Duration::from_secs(3));
        fs::rename(aside, blob).unwrap();
        lock.unlock().unwrap();
    });

    let located = user.locate_with("tiny/llama", &[NO_XET, SHORT_TIMEOUT]);

    assert_same_file(&located.unwrap(), "llama", WEIGHTS);
    assert!(transfers(&user).is_empty());
}

#[test]
fn the_token_of_a_gated_model_goes_with_an_http_download() {
    let [given, saved] = [XetService::Absent; 2].map(user_of);
    fs::write(saved.home.path().join("token"), format!("{TOKEN}\n")).unwrap();
    for (user, token) in [(given, TOKEN), (saved, "")] {
        user.hub.set(Fault::Gated);

        let located = user.locate_with("tiny/llama", &[NO_XET, ("HF_TOKEN", token)]);

        assert_same_file(&located.unwrap(), "llama", WEIGHTS);
    }
}
