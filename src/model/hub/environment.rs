//! The hub's variables, read as Python's client reads them. `hf-hub` reads the others itself.

use std::time::Duration;
use std::{env, fs};

use super::watchdog::Timeouts;

pub(super) fn is_on(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| matches!(&*value.to_ascii_lowercase(), "1" | "true" | "yes" | "on"))
}

pub(super) fn timeouts() -> Timeouts {
    let timeout = |variable, default_seconds| {
        let seconds = env::var(variable).ok().and_then(|value| value.parse().ok());
        Duration::from_secs(
            seconds
                .filter(|&seconds| seconds > 0)
                .unwrap_or(default_seconds),
        )
    };
    Timeouts {
        answer: timeout("HF_HUB_ETAG_TIMEOUT", 10),
        data: timeout("HF_HUB_DOWNLOAD_TIMEOUT", 60),
    }
}

/// The user's access token. `hf-hub` does not show the one that it finds.
pub(super) fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let file =
        env::var_os("HF_TOKEN_PATH").map_or_else(|| hf_hub::hf_home().join("token"), Into::into);
    let places = [env::var("HF_TOKEN").ok(), fs::read_to_string(file).ok()];
    let mut tokens = places.iter().flatten().map(|token| token.trim());
    tokens.find(|token| !token.is_empty()).map(Into::into)
}
