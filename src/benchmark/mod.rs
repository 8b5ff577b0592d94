//! Times your own decode loop eagerly and by replay, and checks that both give the same result.
//!
//! A *pass* is the loop run once, in one [`Mode`], from the same starting state. A *round* is a
//! pass in each mode. [`Benchmark::run`] has an example.

mod report;
mod samples;

use std::time::{Duration, Instant};

pub use report::Report;
pub use samples::Samples;

pub use crate::kinds::Mode;
use crate::{Error, Result, StepError, Stream};

/// The size of a benchmark. Start from [`new`](Self::new) and change fields. Each is at least 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Benchmark {
    /// The steps in a pass.
    pub steps: usize,
    /// The tokens that a step makes, which is its batch size. The default is 1.
    pub tokens_per_step: usize,
    /// The rounds that are timed. The default is 7.
    pub rounds: usize,
    /// The rounds before those, which are checked but not timed. The default is 2: a bucket that a
    /// pass meets only once may need one to warm up and one to be captured.
    pub warm_up_rounds: usize,
}

impl Benchmark {
    /// A benchmark with `steps` steps in each pass.
    pub fn new(steps: usize) -> Self {
        Self {
            steps,
            tokens_per_step: 1,
            rounds: 7,
            warm_up_rounds: 2,
        }
    }

    /// Times `step` in both modes. The three closures take turns with `model`.
    ///
    /// A pass calls `reset`, then `step` with each index from 0, then `read`. The clock runs from
    /// when `stream` has finished the reset until it has finished the last step.
    ///
    /// ```
    /// use hipgraph::benchmark::{Benchmark, Mode};
    /// use hipgraph::{Device, Engine};
    ///
    /// let engine = Engine::new(&Device::best()?)?;
    /// let stream = engine.stream();
    /// let mut output = stream.zeros::<u32>(2)?;
    /// let input = stream.buffer_from(&[1, 2])?;
    /// engine.capture("step", || stream.copy(&output, &input))?;
    ///
    /// let report = Benchmark::new(10).run(
    ///     stream,
    ///     &mut output,
    ///     |output| stream.fill(output, 0),
    ///     |output, mode, _index| match mode {
    ///         Mode::Eager => stream.copy(output, &input),
    ///         Mode::Replay => engine.replay("step"),
    ///     },
    ///     |output| stream.read(output)?.wait(),
    /// )?;
    /// println!("{report}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// A closure's own; [`Error::ResultsDiffer`] if a pass reads anything but what the first eager
    /// pass did; [`Error::InvalidArgument`] if a setting is 0; as for [`Stream::synchronize`].
    pub fn run<M: ?Sized, R: PartialEq, E>(
        &self,
        stream: &Stream,
        model: &mut M,
        mut reset: impl FnMut(&mut M) -> Result<(), E>,
        mut step: impl FnMut(&mut M, Mode, usize) -> Result<(), E>,
        mut read: impl FnMut(&mut M) -> Result<R, E>,
    ) -> Result<Report, StepError<E>> {
        self.compare(|mode| {
            reset(model).map_err(StepError::Step)?;
            stream.synchronize()?;
            let start = Instant::now();
            for index in 0..self.steps {
                step(model, mode, index).map_err(StepError::Step)?;
            }
            stream.synchronize()?;
            let time = start.elapsed();
            Ok((read(model).map_err(StepError::Step)?, time))
        })
    }

    /// As [`run`](Self::run), for a loop that cannot be taken apart into steps, and so keeps its own
    /// clock. `pass` returns its result, and the time that its [`steps`](Self::steps) took.
    ///
    /// # Errors
    /// As for `run`, and [`Error::InvalidArgument`] for a time of zero.
    pub fn run_passes<R: PartialEq, E>(
        &self,
        mut pass: impl FnMut(Mode) -> Result<(R, Duration), E>,
    ) -> Result<Report, StepError<E>> {
        self.compare(|mode| pass(mode).map_err(StepError::Step))
    }

    fn compare<R: PartialEq, E>(
        &self,
        mut pass: impl FnMut(Mode) -> Result<(R, Duration), StepError<E>>,
    ) -> Result<Report, StepError<E>> {
        self.validate()?;
        let (mut expected, mut eager, mut replay) = (None, Vec::new(), Vec::new());
        for round in 0..self.warm_up_rounds.saturating_add(self.rounds) {
            // The order alternates, so that drift in the machine hits both modes alike.
            let modes = match round % 2 {
                0 => [Mode::Eager, Mode::Replay],
                _ => [Mode::Replay, Mode::Eager],
            };
            for mode in modes {
                let (result, time) = pass(mode)?;
                if expected.as_ref().is_some_and(|first| *first != result) {
                    return Err(Error::ResultsDiffer { mode, round }.into());
                }
                expected.get_or_insert(result);
                if round >= self.warm_up_rounds {
                    let rate = self.tokens_per_second(time)?;
                    match mode {
                        Mode::Eager => eager.push(rate),
                        Mode::Replay => replay.push(rate),
                    }
                }
            }
        }
        Ok(Report {
            eager: Samples::from_iter(eager),
            replay: Samples::from_iter(replay),
        })
    }

    fn validate(&self) -> Result<()> {
        let settings = [
            ("steps", self.steps),
            ("tokens_per_step", self.tokens_per_step),
            ("rounds", self.rounds),
            ("warm_up_rounds", self.warm_up_rounds),
        ];
        match settings.into_iter().find(|(_, value)| *value == 0) {
            Some((name, _)) => Err(Error::invalid(format!(
                "a benchmark's `{name}` is 0; make it at least 1"
            ))),
            None => Ok(()),
        }
    }

    fn tokens_per_second(&self, pass_time: Duration) -> Result<f64> {
        if pass_time.is_zero() {
            let message = "a benchmark's pass took no time; return the time that its steps took";
            return Err(Error::invalid(message));
        }
        Ok(self.steps as f64 * self.tokens_per_step as f64 / pass_time.as_secs_f64())
    }
}
