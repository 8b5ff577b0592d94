//! `hipgraph doctor --worker`, which compiles and runs kernel checks for a report.
//!
//! It reads a [`Task`] from each line of its input, and answers in JSON. An error ends it, since the
//! device may be of no more use to this process.

use hipgraph::Compiler;
use hipgraph::model::KernelCheck;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::child::ANSWER;
use crate::args::DeviceChoice;
use crate::output::Results;
use crate::{Result, open};

/// What decides which checks there are.
#[derive(Clone, Deserialize, Serialize)]
pub struct Card {
    pub arch: String,
    pub wave_size: u32,
}

impl Card {
    pub fn is_cpu(&self) -> bool {
        self.arch == "cpu"
    }

    pub fn checks(&self) -> Vec<KernelCheck> {
        KernelCheck::all(&self.arch, self.wave_size)
    }
}

#[derive(Deserialize, Serialize)]
pub enum Task {
    /// The answer is the device's [`Card`].
    Describe,
    /// Fills the cache for the check of this number, without opening the device. The answer is null.
    Compile(Card, usize),
    /// The answer is how that check's kernel differs from its twin, or null.
    Run(Card, usize),
}

pub fn run(choice: &DeviceChoice) -> Result {
    let (mut opened, mut all) = (None, None);
    let mut device = || -> Result<_> {
        let device = opened.take().map_or_else(|| open::device(choice), Ok)?;
        Ok(opened.insert(device).clone())
    };
    for line in std::io::stdin().lines() {
        let task: Task = serde_json::from_str(&line?)?;
        let answer = match &task {
            Task::Describe => {
                let info = device()?.info().clone();
                json!(Card {
                    arch: info.arch,
                    wave_size: info.wave_size
                })
            }
            Task::Compile(card, number) | Task::Run(card, number) => {
                let checks = all.get_or_insert_with(|| card.checks());
                let check = checks.get(*number).ok_or("there is no such check")?;
                if matches!(task, Task::Run(..)) {
                    json!(check.run(&device()?)?)
                } else {
                    for program in check.programs() {
                        Compiler::new(&card.arch)?.compile(program)?;
                    }
                    json!(null)
                }
            }
        };
        writeln!(Results::new(), "{ANSWER}{answer}")?;
    }
    Ok(())
}
