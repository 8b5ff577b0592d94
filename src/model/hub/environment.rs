//! The hub's variables, read as Python's `huggingface_hub` reads them, so that both use one cache
//! and one token.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use uzers::os::unix::UserExt;

/// The folder that holds every cached model.
pub(super) fn cache() -> PathBuf {
    let given = env::var_os("HF_HUB_CACHE").or_else(|| env::var_os("HUGGINGFACE_HUB_CACHE"));
    expand(given.map_or_else(|| home().join("hub"), Into::into))
}

fn home() -> PathBuf {
    let usual = || {
        let caches = env::var_os("XDG_CACHE_HOME").unwrap_or("~/.cache".into());
        Path::new(&caches).join("huggingface")
    };
    expand(env::var_os("HF_HOME").map_or_else(usual, Into::into))
}

pub(super) fn endpoint() -> String {
    let endpoint = first_set(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
    endpoint.trim().trim_end_matches('/').into()
}

pub(super) fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// The user's access token.
pub(super) fn token() -> Option<String> {
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    let file = env::var_os("HF_TOKEN_PATH").map_or_else(|| home().join("token"), Into::into);
    let given = first_set(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
    let saved = fs::read_to_string(expand(file)).ok();
    let tokens = given.into_iter().chain(saved);
    tokens
        .map(|token| token.trim().replace(['\r', '\n'], ""))
        .find(|token| !token.is_empty())
}

/// How long the hub may take to describe a file, or to list them.
pub(super) fn answer_timeout() -> Duration {
    timeout("HF_HUB_ETAG_TIMEOUT", 10)
}

/// How long a download may go with no new bytes.
pub(super) fn stall_timeout() -> Duration {
    timeout("HF_HUB_DOWNLOAD_TIMEOUT", 60)
}

fn timeout(variable: &str, default_seconds: u64) -> Duration {
    let given = first_set(&[variable]).and_then(|value| value.trim().parse().ok());
    let seconds = given.filter(|&it| it > 0).unwrap_or(default_seconds);
    // A century is as good as longer, and cannot overflow a deadline.
    Duration::from_secs(seconds.min(u32::MAX.into()))
}

/// The first of the variables' values that is not empty.
pub(super) fn first_set(variables: &[&str]) -> Option<String> {
    let mut values = variables.iter().filter_map(|name| env::var(name).ok());
    values.find(|value| !value.is_empty())
}

fn is_on(variables: &[&str]) -> bool {
    first_set(variables)
        .is_some_and(|value| matches!(&*value.to_ascii_lowercase(), "1" | "true" | "yes" | "on"))
}

/// Replaces a leading `~` or `~user`, and then variables. What is unknown stays as it is written.
fn expand(path: PathBuf) -> PathBuf {
    let Some(text) = path.to_str() else {
        return path;
    };
    let (first, rest) = text.split_at(text.find('/').unwrap_or(text.len()));
    let home = first.strip_prefix('~').and_then(|user| match user {
        "" => env::home_dir(),
        user => Some(uzers::get_user_by_name(user)?.home_dir().into()),
    });
    let text = format!("{}{rest}", home.unwrap_or(first.into()).display());
    let text = shellexpand::env_with_context_no_errors(&text, |name| env::var(name).ok());
    text.into_owned().into()
}
