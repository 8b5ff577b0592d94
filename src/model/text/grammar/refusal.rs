//! The errors for constraints that cannot be used.

use std::fmt;

use crate::model::error::{Error, Result};

/// The longest regex or grammar, and the longest schema when written without white space.
const MAX_BYTES: usize = 1 << 20;
/// llguidance's messages can quote a whole regex, so only this much of each end is kept.
const MESSAGE_END_CHARS: usize = 200;

pub(super) fn invalid(cause: impl Into<String>) -> Error {
    Error::InvalidConstraint {
        cause: cause.into(),
    }
}

/// An error of llguidance's, in one line and without its quotations from the grammar.
pub(super) fn refused(error: impl fmt::Display) -> Error {
    let message = error.to_string();
    let message = match message.strip_prefix("panic:") {
        Some(cause) => format!("it is past a limit of llguidance:{cause}"),
        None => message,
    };
    let is_quotation = |line: &str| {
        let rest = line
            .trim_start()
            .trim_start_matches(|it: char| it.is_ascii_digit());
        rest.starts_with(" | ") || rest.starts_with('^') || line.starts_with("    ")
    };
    // A place in the rewritten schema would mean nothing to the caller.
    let is_detail = |line: &str| line == "<backtrace>" || line.starts_with("  while processing #");
    let lines = message.lines().take_while(|line| !is_detail(line));
    let lines = lines.filter(|line| !line.is_empty() && !is_quotation(line));
    let line = Vec::from_iter(lines.map(str::trim)).join(" ");
    let mut letters = Vec::from_iter(line.chars().filter(|it| !it.is_control()));
    if letters.len() > 2 * MESSAGE_END_CHARS {
        letters.splice(MESSAGE_END_CHARS..letters.len() - MESSAGE_END_CHARS, ['…']);
    }
    invalid(String::from_iter(letters))
}

pub(super) fn check_bytes(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(invalid(format!(
            "it has {bytes} bytes, and the limit is {MAX_BYTES}"
        )));
    }
    Ok(())
}

/// A name from a constraint, short and safe to print.
pub(super) fn shown(name: &str) -> String {
    name.escape_debug().take(64).collect()
}
