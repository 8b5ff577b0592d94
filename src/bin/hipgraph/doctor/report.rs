//! `hipgraph doctor --report`: one file that says whether this machine runs hipgraph rightly.
//!
//! This process never touches the device. Each part runs in a [`Child`], and is named in the file
//! before it starts.

use std::io;
use std::num::NonZero;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

use super::child::Child;
use super::page::Page;
use super::worker::{Card, Task};
use crate::args::DeviceChoice;
use crate::output::notice;
use crate::{Result, console};

/// For one kernel, or for a whole part of another kind.
const PATIENCE: Duration = Duration::from_secs(120);
/// After so many kernels have hung, the rest are not tried.
const MOST_HANGS: usize = 2;
/// Each takes some hundreds of megabytes.
const MOST_COMPILERS: usize = 16;

pub fn write(path: &Path, choice: &DeviceChoice) -> Result {
    let named = |error| format!("cannot write the report to {}: {error}", path.display());
    let mut report = Report {
        page: Page::create(path).map_err(named)?,
        children: Children {
            choice,
            cache: tempfile::tempdir()?,
        },
        failed: Vec::new(),
    };
    // So that the cache is removed, and the file says why it is short.
    console::watch_interrupts();
    report.run().map_err(named)?;
    notice!("The report is in {}.", path.display());
    match report.failed.is_empty() || console::interrupted() {
        true => Ok(()),
        false => Err(format!("these parts failed: {}", report.failed.join(", ")).into()),
    }
}

struct Children<'a> {
    choice: &'a DeviceChoice,
    /// An empty kernel cache, so that the compiler is tested too and the user's is left as it is.
    cache: TempDir,
}

impl Children<'_> {
    fn start(&self, args: &str) -> std::result::Result<Child, String> {
        let start = || {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .args(args.split(' '))
                .env("HIPGRAPH_CACHE_DIR", self.cache.path());
            if let Some(backend) = self.choice.backend.named() {
                command.arg(format!("--backend={backend}"));
            }
            command.args(self.choice.device.map(|it| format!("--device={it}")));
            Child::start(command, PATIENCE)
        };
        start().map_err(|error| format!("It did not start: {error}."))
    }

    /// Gives a task to `worker`, which is started if it is `None`, and left so if it fails.
    fn ask<T: DeserializeOwned>(
        &self,
        worker: &mut Option<Child>,
        task: &Task,
    ) -> std::result::Result<T, Lost> {
        let lost = |last_words, is_hung| Lost {
            last_words,
            is_hung,
        };
        let started = worker
            .take()
            .map_or_else(|| self.start("doctor --worker"), Ok);
        let mut child = started.map_err(|it| lost(it, false))?;
        let answer = child
            .ask(&json!(task).to_string())
            .map_err(|it| lost(it, child.is_hung))?;
        *worker = Some(child);
        serde_json::from_str(&answer).map_err(|_| lost(answer, false))
    }

    /// hiprtc compiles one program at a time in a process, however many threads ask.
    fn compile(&self, card: &Card, checks: usize) {
        let (next, cores) = (AtomicUsize::new(0), std::thread::available_parallelism());
        let work = || {
            let mut worker = None;
            while let number = next.fetch_add(1, Relaxed)
                && number < checks
                && !console::interrupted()
            {
                // An error comes again when the check runs, and is written down then.
                let outcome = self.ask::<()>(&mut worker, &Task::Compile(card.clone(), number));
                if outcome.is_err_and(|it| it.is_hung) {
                    break;
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..cores.map_or(1, NonZero::get).min(MOST_COMPILERS) {
                scope.spawn(work);
            }
        });
    }
}

/// How a worker ended.
struct Lost {
    last_words: String,
    is_hung: bool,
}

struct Report<'a> {
    page: Page,
    children: Children<'a>,
    /// The titles of parts.
    failed: Vec<&'static str>,
}

impl Report<'_> {
    fn run(&mut self) -> io::Result<()> {
        self.page.write(
            "# hipgraph report\n\nMade by `hipgraph doctor --report`, with paths, host name and user name \
             taken out. If it does not end with a result, it was cut short in what it names last.\n",
        )?;
        let (start, mut is_cpu) = (Instant::now(), false);
        self.part("Self-test", |it| it.command("doctor"))?;
        self.part("Kernels", |it| {
            let mut worker = None;
            match it.children.ask::<Card>(&mut worker, &Task::Describe) {
                Ok(card) => {
                    is_cpu = card.is_cpu();
                    it.kernels(&card, worker)
                }
                Err(lost) => it.page.quote(&lost.last_words).map(|()| false),
            }
        })?;
        let size = match is_cpu {
            true => "--context 2 --tokens 3 --runs 1",
            false => "--tokens 128 --runs 3",
        };
        let bench = format!("bench --shape smollm2-135m {size}");
        self.part("Eager against replay", |it| it.command(&bench))?;

        let result = match self.failed.join(", ") {
            _ if console::interrupted() => "Interrupted.".into(),
            failed if failed.is_empty() => "Everything passed.".into(),
            failed => format!("**FAILED:** {failed}."),
        };
        let seconds = start.elapsed().as_secs();
        (self.page).write(&format!("\n## Result\n\n{result} It took {seconds} s.\n"))
    }

    /// `work` returns whether it passed.
    fn part(
        &mut self,
        title: &'static str,
        work: impl FnOnce(&mut Self) -> io::Result<bool>,
    ) -> io::Result<()> {
        if !console::interrupted() {
            notice!("{title}...");
            self.page.write(&format!("\n## {title}\n\n"))?;
            if !work(self)? {
                self.failed.push(title);
            }
        }
        Ok(())
    }

    /// Quotes what another subcommand prints.
    fn command(&mut self, args: &str) -> io::Result<bool> {
        self.page.write(&format!("`hipgraph {args}`:\n\n"))?;
        let mut written = Ok(());
        let outcome = self.children.start(args).and_then(|child| {
            child.finish(|line| {
                if written.is_ok() {
                    written = self.page.quote(line);
                }
            })
        });
        written?;
        outcome.map_or_else(
            |ending| self.page.quote(&ending).map(|()| false),
            |()| Ok(true),
        )
    }

    fn kernels(&mut self, card: &Card, mut worker: Option<Child>) -> io::Result<bool> {
        let checks = card.checks();
        self.page.write(match card.is_cpu() {
            true => {
                "On the CPU a kernel is its Rust twin, so this compares the twins with themselves. It shows \
                 that they run and repeat their results, and nothing about any GPU.\n\n"
            }
            false => {
                "Each kernel is compiled, and compared with its Rust twin on random inputs. Those with a \
                 star use matrix units.\n\n"
            }
        })?;
        if !card.is_cpu() {
            let start = Instant::now();
            self.children.compile(card, checks.len());
            (self.page).write(&format!(
                "Compiling took {} s.\n\n",
                start.elapsed().as_secs()
            ))?;
        }
        let (mut passed, mut tried, mut hangs) = (0, 0, 0);
        while tried < checks.len() && hangs < MOST_HANGS && !console::interrupted() {
            let star = if checks[tried].uses_matrix_units() {
                "*"
            } else {
                " "
            };
            (self.page).write(&format!("    {star} {:72} ", checks[tried].name()))?;
            let answer = self
                .children
                .ask(&mut worker, &Task::Run(card.clone(), tried));
            if console::interrupted() {
                self.page.write("interrupted\n")?;
                break;
            }
            let failure: Option<String> = answer.unwrap_or_else(|lost| {
                hangs += usize::from(lost.is_hung);
                Some(lost.last_words)
            });
            tried += 1;
            passed += usize::from(failure.is_none());
            self.page.write(if failure.is_none() {
                "passed\n"
            } else {
                "FAILED\n"
            })?;
            for line in failure.iter().flat_map(|it| it.lines()) {
                self.page.quote(&format!("      {line}"))?;
            }
        }
        let (failed, left) = (tried - passed, checks.len() - tried);
        (self.page).write(&format!(
            "\n{passed} passed, {failed} failed, {left} not run.\n"
        ))?;
        Ok(passed == checks.len())
    }
}
