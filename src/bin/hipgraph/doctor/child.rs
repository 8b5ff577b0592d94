//! Another process of this command, which a driver can take down or hang without ending the report.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// What starts a line that is an answer. Drivers and compilers print lines too.
pub const ANSWER: &str = "hipgraph answers: ";

pub struct Child {
    process: std::process::Child,
    /// Of its standard output and error together.
    lines: Receiver<String>,
    patience: Duration,
    /// Whether it ran out of that.
    pub is_hung: bool,
}

impl Child {
    /// It has `patience` for each answer, or to finish.
    pub fn start(mut command: Command, patience: Duration) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        command
            .stdin(Stdio::piped())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        let process = command.spawn()?;
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let mut each = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            each.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self {
            process,
            lines,
            patience,
            is_hung: false,
        })
    }

    /// The error is what it printed, and how it ended.
    pub fn ask(&mut self, question: &str) -> Result<String, String> {
        if let Some(input) = &mut self.process.stdin {
            // If it is gone, its output says why.
            let _ = writeln!(input, "{question}");
        }
        let mut printed = String::new();
        match self.listen(|line| printed += &format!("{line}\n")) {
            Some(answer) => Ok(answer),
            None => Err(printed + &self.ending().err().unwrap_or("It ended early.".into())),
        }
    }

    /// Passes on each line that it prints. The error is how it ended.
    pub fn finish(mut self, show: impl FnMut(&str)) -> Result<(), String> {
        self.listen(show);
        self.ending()
    }

    fn listen(&mut self, mut show: impl FnMut(&str)) -> Option<String> {
        let deadline = Instant::now() + self.patience;
        loop {
            match (self.lines).recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => match line.split_once(ANSWER) {
                    Some((_, answer)) => return Some(answer.into()),
                    None => show(&line),
                },
                Err(error) => {
                    self.is_hung = error == RecvTimeoutError::Timeout;
                    return None;
                }
            }
        }
    }

    fn ending(&mut self) -> Result<(), String> {
        if self.is_hung {
            return Err(format!("It was stopped after {:?}.", self.patience));
        }
        match self.process.wait() {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(format!("It ended with {status}.")),
            Err(error) => Err(error.to_string()),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        // One that is stuck in a driver may never end.
        if !self.is_hung {
            let _ = self.process.wait();
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn shell(script: &str, patience: Duration) -> Child {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Child::start(command, patience).unwrap()
    }

    #[test]
    fn a_child_that_dies_leaves_its_last_words_and_its_signal() {
        let script =
            format!("read a; echo noise; echo {ANSWER}$a; read b; echo fault >&2; kill -9 $$");
        let mut child = shell(&script, Duration::from_secs(60));
        assert_eq!(child.ask("1").unwrap(), "1");
        let ending = child.ask("2").unwrap_err();
        assert_eq!(ending, "fault\nIt ended with signal: 9 (SIGKILL).");
    }

    #[test]
    fn a_child_that_hangs_is_given_up() {
        let mut child = shell("read a; read b", Duration::from_millis(50));
        assert_eq!(child.ask("1").unwrap_err(), "It was stopped after 50ms.");
        assert!(child.is_hung);
    }
}
