//! Starts the local ranks as copies of this command, and sees that no process outlives a failure.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use hipgraph::Communicator;
use parking_lot::Mutex;

use crate::Result;
use crate::console::{self, exit_now};
use crate::output::notice;

/// Marks the ranks that rank 0 has started.
const CHILD_VARIABLE: &str = "HIPGRAPH_STARTED_BY_RANK_0";
const ROUND: Duration = Duration::from_millis(50);
/// How long a process has, after a failure, to tell its clients and end by itself.
pub const GRACE: Duration = Duration::from_secs(5);
/// How long a child has to say what has gone wrong with it.
const LAST_WORDS: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Supervisor {
    /// From rank 1 on.
    children: Mutex<Vec<Child>>,
    communicator: Mutex<Option<Communicator>>,
}

pub fn is_child() -> bool {
    env::var_os(CHILD_VARIABLE).is_some()
}

/// Makes a child end with its parent, however that ends: its standard input then closes.
pub fn end_with_parent() {
    thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        if !console::interrupted() {
            notice!("error: the ranks cannot go on: rank 0 has ended");
        }
        exit_now(1);
    });
}

impl Supervisor {
    pub fn start_children(&self, ranks: usize) -> Result {
        for rank in 1..ranks {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args_os().skip(1));
            let numbers = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks)];
            command.envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env(CHILD_VARIABLE, "1");
            // The library logs to standard output, which is for rank 0's results.
            let child = command.stdin(Stdio::piped()).stdout(io::stderr()).spawn();
            let child = child.map_err(|cause| format!("cannot start rank {rank}: {cause}"))?;
            self.children.lock().push(child);
        }
        Ok(())
    }

    pub fn adopt(&self, communicator: &Communicator) {
        *self.communicator.lock() = Some(communicator.clone());
    }

    /// Ends the process after a failure, even if its main thread is stuck in a library or a pipe.
    pub fn start_watching(self: &Arc<Self>) {
        let this = self.clone();
        thread::spawn(move || {
            loop {
                thread::sleep(ROUND);
                let failure = match (this.lost_child(), &*this.communicator.lock()) {
                    (None, None) => continue,
                    (Some(cause), None) => this.exit(&cause),
                    (lost, Some(communicator)) => {
                        lost.into_iter().for_each(|cause| communicator.abort(cause));
                        communicator.check()
                    }
                };
                if let Err(error) = failure {
                    thread::sleep(GRACE);
                    this.exit(&error);
                }
            }
        });
    }

    pub fn finish(&self, code: u8) -> ! {
        // Our last message to the others is on its way once the communicator has ended.
        let communicator = self.communicator.lock().take();
        drop(communicator);
        self.end_children();
        let _ = io::stdout().flush();
        exit_now(code)
    }

    pub fn fail(&self, rank: usize, error: &dyn Display) -> ! {
        if !self.children.lock().is_empty() && self.communicator.lock().is_some() {
            thread::sleep(LAST_WORDS);
        }
        match rank {
            0 => self.exit(error),
            _ => self.exit(&format_args!("on rank {rank}, {error}")),
        }
    }

    fn lost_child(&self) -> Option<String> {
        let mut children = self.children.lock();
        (1..).zip(&mut *children).find_map(|(rank, child)| {
            let status = child.try_wait().ok()?.filter(|status| !status.success())?;
            Some(format!("rank {rank} has ended ({status})"))
        })
    }

    fn end_children(&self) {
        let mut children = self.children.lock();
        for child in &mut *children {
            let _ = child.kill();
        }
        for mut child in children.drain(..) {
            let _ = child.wait();
        }
    }

    fn exit(&self, error: &dyn Display) -> ! {
        self.end_children();
        notice!("error: {error}");
        exit_now(1)
    }
}
