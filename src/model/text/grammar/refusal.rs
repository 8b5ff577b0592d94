//! The errors for constraints that cannot be used.

use std::fmt;

use crate::model::error::{Error, Result};

/// The longest regex or grammar, and the longest schema when written without white space.
const MAX_BYTES: usize = 1 << 20;
/// llguidance's messages can quote a whole grammar.
const MAX_MESSAGE_CHARS: usize = 400;

pub(super) fn invalid(cause: impl Into<String>) -> Error {
    Error::InvalidConstraint {
        cause: cause.into(),
    }
}

/// An error of llguidance's, in one line and without its quotations from the grammar.
pub(super) fn refused(error: impl fmt::Display) -> Error {
    let message = error.to_string();
    let is_quotation = |line: &str| {
        let rest = line
            .trim_start()
            .trim_start_matches(|it: char| it.is_ascii_digit());
        rest.starts_with(" | ") || rest.starts_with('^') || line.starts_with("    ")
    };
    let lines = message.lines().take_while(|line| *line != "<backtrace>");
    let lines = lines.filter(|line| !line.is_empty() && !is_quotation(line));
    let line = Vec::from_iter(lines.map(str::trim)).join(" ");
    let letters = line.chars().filter(|it| !it.is_control());
    invalid(String::from_iter(letters.take(MAX_MESSAGE_CHARS)))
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
