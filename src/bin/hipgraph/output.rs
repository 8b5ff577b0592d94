//! All that the command prints goes through here, so that no text can control a terminal.
//!
//! A reply, a model's files and the hub can each hold escape sequences, which could rewrite the
//! screen or fill the clipboard. Such characters are shown as JSON writes them: `\u001b`.

use std::fmt::{Arguments, Write as _};
use std::io::{self, IsTerminal, Write};

/// Standard output, for `write!`. A pipe or a file gets the text as it is.
pub struct Results {
    is_terminal: bool,
}

impl Results {
    pub fn new() -> Self {
        let is_terminal = io::stdout().is_terminal();
        Self { is_terminal }
    }

    /// One write, so that a process which is killed leaves no half of a line.
    pub fn write_fmt(&mut self, text: Arguments<'_>) -> io::Result<()> {
        let text = match self.is_terminal {
            true => escape(text),
            false => text.to_string(),
        };
        io::stdout().write_all(text.as_bytes())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if that is closed.
macro_rules! notice {
    ($($text:tt)*) => {
        crate::output::write_notice(format_args!($($text)*))
    };
}
pub(crate) use notice;

/// Escapes even for a file, since a log is read on a terminal later.
pub fn write_notice(text: Arguments<'_>) {
    let _ = io::stderr().write_all((escape(text) + "\n").as_bytes());
}

/// Whether a notice can be written without waiting. It cannot if a pipe is full and nobody reads it.
pub fn has_room_for_notice() -> bool {
    let mut stderr = libc::pollfd {
        fd: libc::STDERR_FILENO,
        events: libc::POLLOUT,
        revents: 0,
    };
    // SAFETY: the pointer is to one `pollfd`, which outlives the call.
    unsafe { libc::poll(&mut stderr, 1, 0) == 1 }
}

pub fn escape(text: Arguments<'_>) -> String {
    let mut escaped = String::new();
    for letter in text.to_string().chars() {
        let reorders_text = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders_text || (letter.is_control() && !matches!(letter, '\n' | '\t')) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn what_a_terminal_would_obey_is_escaped_and_json_keeps_its_meaning() {
        let text = "a\x1b[2J\u{9b}\x07\x08\r\x7f\u{202e}é\t灯\n";
        let shown = "a\\u001b[2J\\u009b\\u0007\\u0008\\u000d\\u007f\\u202eé\t灯\n";
        assert_eq!(escape(format_args!("{text}")), shown);

        let json = escape(format_args!("{}", serde_json::json!(text)));
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
