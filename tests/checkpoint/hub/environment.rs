//! The variables, which mean what they do to `huggingface_hub`.

use std::fs;

use super::{User, finish};
use crate::fixture::assert_refused;
use crate::mock_hub::MockHub;

#[test]
fn the_cache_is_where_python_has_it() {
    let cases: [(&[(&str, &str)], &str); 11] = [
        (&[("HF_HOME", "~/hf")], "hf/hub"),
        (&[], ".cache/huggingface/hub"),
        (&[("HF_HOME", "$HOME/${DISK}x"), ("DISK", "d")], "dx/hub"),
        (&[("HF_HOME", "~/$UNSET")], "$UNSET/hub"),
        (&[("HF_HOME", "$DISK"), ("DISK", "~/d")], "d/hub"),
        (&[("HF_HOME", "")], "hub"),
        (&[("XDG_CACHE_HOME", "~/x")], "x/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/x"), ("HF_HOME", "~")], "hub"),
        (&[("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "~/c")], "c"),
        (&[("HF_HOME", "~"), ("HUGGINGFACE_HUB_CACHE", "~/o")], "o"),
        (
            &[("HF_HUB_CACHE", "~/c"), ("HUGGINGFACE_HUB_CACHE", "~/o")],
            "c",
        ),
    ];
    for (variables, cache) in cases {
        let user = User::new();
        let mut command = user.command("tiny/llama");
        command.env_remove("HF_HOME").envs(variables.to_vec());

        finish(command.spawn().unwrap()).unwrap();

        let main = user.path(cache).join("models--tiny--llama/refs/main");
        assert!(main.is_file(), "{variables:?}");
    }
}

#[test]
fn a_tilde_may_name_a_user() {
    let variables = [("HF_HUB_CACHE", "~root/absent"), ("HF_HUB_OFFLINE", "1")];

    let located = User::new().locate_with("tiny/llama", &variables);

    assert_refused(located, &["cache at /root/absent,"]);
}

#[test]
fn either_variable_turns_downloads_off_and_the_hubs_own_decides() {
    let user = User::new();
    for variables in [
        &[("HF_HUB_OFFLINE", "True")][..],
        &[("TRANSFORMERS_OFFLINE", "1")],
        &[("TRANSFORMERS_OFFLINE", "yes"), ("HF_HUB_OFFLINE", "")],
    ] {
        let located = user.locate_with("tiny/llama", variables);
        assert_refused(located, &["tiny/llama", variables[0].0]);
    }
    assert!(user.hub.take_requests().is_empty());

    let online = [("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")];
    assert!(user.locate_with("tiny/llama", &online).is_ok());
}

#[test]
fn the_token_is_the_one_that_python_sends() {
    const OLD: (&str, &str) = ("HUGGING_FACE_HUB_TOKEN", "old");
    let user = User::new();
    fs::write(user.path("token"), " saved\r\n\n").unwrap();
    fs::write(user.path("other"), "other").unwrap();
    for (variables, token) in [
        (&[OLD][..], Some("old")),
        (&[], Some("saved")),
        (&[OLD, ("HF_TOKEN", " new\n")], Some("new")),
        (&[OLD, ("HF_TOKEN", "")], Some("old")),
        (&[OLD, ("HF_TOKEN", " ")], Some("saved")),
        (&[("HF_TOKEN_PATH", "~/other")], Some("other")),
        (&[("HF_TOKEN_PATH", "$HOME/absent")], None),
        (&[OLD, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "ON")], None),
    ] {
        assert_refused(user.locate_with("tiny/absent", variables), &["spelling"]);

        let sent = user.hub.take_requests().remove(0).authorization;
        let expected = token.map(|token| format!("Bearer {token}"));
        assert_eq!(sent, expected, "{variables:?}");
    }
}

#[test]
fn the_endpoint_may_end_in_a_slash_and_a_timeout_may_be_huge() {
    let user = User::new();
    let endpoint = format!("{}//", user.hub.endpoint);
    let for_ever = u64::MAX.to_string();
    let variables = [
        ("HF_ENDPOINT", &*endpoint),
        ("HF_HUB_ETAG_TIMEOUT", &for_ever),
        ("HF_HUB_DOWNLOAD_TIMEOUT", &for_ever),
    ];

    let located = user.locate_with("tiny/llama", &variables).unwrap();

    assert!(located.dir.join("config.json").is_file());
}

#[test]
fn a_proxy_is_used_for_its_own_scheme_unless_the_host_is_exempt() {
    let proxy = MockHub::start();
    let address = &*proxy.endpoint;
    for (variables, is_used) in [
        (&[("http_proxy", address)][..], true),
        (&[("ALL_PROXY", address)], true),
        (&[("HTTPS_PROXY", address)], false),
        (&[("HTTP_PROXY", address), ("NO_PROXY", "127.0.0.1")], false),
    ] {
        let user = User::new();

        user.locate_with("tiny/llama", variables).unwrap();

        assert_eq!(user.downloads().is_empty(), is_used, "{variables:?}");
    }
}
