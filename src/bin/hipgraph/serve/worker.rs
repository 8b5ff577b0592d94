//! The thread that owns the scheduler. It hands out tokens through channels that never fill, so no
//! client can hold it up; a request's length bounds what waits in its channel.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use hipgraph::Device;
use hipgraph::Error::{DeviceLost, RanksFailed};
use hipgraph::model::{Error, Request, Scheduler, Token, Update};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{SemaphorePermit, oneshot};

use super::failure::Failure;
use super::metrics::Metrics;
use crate::Result;
use crate::output::notice;

/// How often an idle worker checks that its device and its ranks are still there.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub enum Message {
    Start(Box<(Request, Job)>),
    /// Ends the worker, and with it every request.
    Stop,
}

/// A token's log-probability, and the likeliest tokens of its position if those are wanted.
pub struct Scores {
    pub logprob: f32,
    pub likeliest: Vec<(u32, f32)>,
}

pub enum Step {
    /// For the prompt's next token, from its second on.
    Prompt(Scores),
    Token(Token, Scores),
}

/// A step or a failure, after the number of its choice.
pub type Report = (usize, std::result::Result<Step, Failure>);

/// One choice of a request.
pub struct Job {
    choice: usize,
    reports: UnboundedSender<Report>,
    /// It closes when the client hangs up or a stop string is found.
    interest: oneshot::Sender<()>,
    _place: SemaphorePermit<'static>,
    arrived: Instant,
    last_token: Option<Instant>,
    /// For the token that comes next.
    likeliest: Vec<(u32, f32)>,
    /// The other choices for its prompt. They start at its first token, and so find the prompt in
    /// the prefix cache.
    pub followers: Vec<(Request, Job)>,
}

impl Job {
    /// Dropping the receiver cancels the job.
    pub fn new(
        choice: usize,
        reports: UnboundedSender<Report>,
        place: SemaphorePermit<'static>,
        arrived: Instant,
    ) -> (Self, oneshot::Receiver<()>) {
        let (interest, receiver) = oneshot::channel();
        let job = Self {
            choice,
            reports,
            interest,
            _place: place,
            arrived,
            last_token: None,
            likeliest: Vec::new(),
            followers: Vec::new(),
        };
        (job, receiver)
    }

    /// If the client has gone, the next step sees that.
    fn report(&self, step: Step) {
        let _ = self.reports.send((self.choice, Ok(step)));
    }

    /// Gives up the job's places first, since the client may send its next request at once.
    fn end(self, last: std::result::Result<Step, Failure>) {
        drop((self._place, self.followers));
        let _ = self.reports.send((self.choice, last));
    }
}

pub struct Worker<'a> {
    scheduler: Scheduler<'a>,
    device: &'a Device,
    metrics: &'a Metrics,
    inbox: Receiver<Message>,
    /// By the scheduler's number.
    jobs: HashMap<usize, Job>,
}

impl<'a> Worker<'a> {
    pub fn new(
        scheduler: Scheduler<'a>,
        device: &'a Device,
        metrics: &'a Metrics,
        inbox: Receiver<Message>,
    ) -> Self {
        metrics.publish(&scheduler);
        Self {
            scheduler,
            device,
            metrics,
            inbox,
            jobs: HashMap::new(),
        }
    }

    /// Fails only if the device or a rank is lost.
    pub fn run(mut self) -> Result {
        loop {
            let patience = if self.jobs.is_empty() {
                PROBE_INTERVAL
            } else {
                Duration::ZERO
            };
            let outcome = match self.inbox.recv_timeout(patience) {
                Ok(Message::Start(start)) => {
                    let (request, job) = *start;
                    self.start(request, job);
                    continue;
                }
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Err(_) if self.jobs.is_empty() => self.probe(),
                Err(_) => self.step(),
            };
            if let Err(error) = outcome {
                self.fail_all(&error);
                if matches!(error, Error::Engine(DeviceLost { .. } | RanksFailed { .. })) {
                    return Err(error.into());
                }
                notice!("error: {error}");
            }
        }
    }

    fn probe(&mut self) -> hipgraph::model::Result<()> {
        self.device.memory()?;
        self.scheduler.step().map(drop)
    }

    fn start(&mut self, request: Request, job: Job) {
        match self.scheduler.submit(request) {
            Ok(number) => drop(self.jobs.insert(number, job)),
            Err(error) => job.end(Err(error.into())),
        }
    }

    fn step(&mut self) -> hipgraph::model::Result<()> {
        for (number, _) in self.jobs.extract_if(|_, job| job.interest.is_closed()) {
            self.scheduler.cancel(number);
        }
        let updates = self.scheduler.step()?;
        // Before the tokens go out, so that a client who has its answer sees it counted.
        self.metrics.publish(&self.scheduler);
        let now = Instant::now();
        for update in updates {
            match update {
                Update::Token(token) => self.deliver(token, now),
                Update::TopLogprobs {
                    request, tokens, ..
                } => {
                    self.jobs
                        .entry(request)
                        .and_modify(|job| job.likeliest = tokens);
                }
                Update::PromptLogprob {
                    request,
                    logprob,
                    likeliest,
                    ..
                } => {
                    if let Some(job) = self.jobs.get(&request) {
                        job.report(Step::Prompt(Scores { logprob, likeliest }));
                    }
                }
                Update::Failed { request, error, .. } => {
                    if let Some(job) = self.jobs.remove(&request) {
                        job.end(Err(error.into()));
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn deliver(&mut self, token: Token, now: Instant) {
        let Some(job) = self.jobs.get_mut(&token.request) else {
            return;
        };
        match job.last_token.replace(now) {
            Some(last) => self.metrics.count_next_token(now - last),
            None => self.metrics.count_first_token(now - job.arrived),
        }
        let followers = std::mem::take(&mut job.followers);
        let scores = Scores {
            logprob: token.logprob,
            likeliest: std::mem::take(&mut job.likeliest),
        };
        let step = Step::Token(token, scores);
        if token.finish.is_none() {
            job.report(step);
        } else if let Some(job) = self.jobs.remove(&token.request) {
            job.end(Ok(step));
        }
        for (request, job) in followers {
            self.start(request, job);
        }
    }

    fn fail_all(&mut self, error: &Error) {
        for (number, job) in self.jobs.drain() {
            self.scheduler.cancel(number);
            job.end(Err(Failure::internal(error)));
        }
        self.metrics.publish(&self.scheduler);
    }
}

#[cfg(test)]
mod tests {
    use hipgraph::model::{Checkpoint, Decoder, DecoderOptions};
    use tokio::sync::{Semaphore, mpsc};

    use super::*;

    #[test]
    fn a_hang_up_frees_the_pages_and_the_place_in_one_step() {
        static PLACES: Semaphore = Semaphore::const_new(1);
        let (device, metrics) = (Device::cpu(), Metrics::new());
        let checkpoint = Checkpoint::open("tests/fixtures/llama").unwrap();
        let mut decoder =
            Decoder::new(&device, &checkpoint, &DecoderOptions::default(), |_| ()).unwrap();
        let mut worker = Worker::new(
            decoder.scheduler(),
            &device,
            &metrics,
            std::sync::mpsc::channel().1,
        );
        let (sender, client) = mpsc::unbounded_channel();
        let (job, interest) = Job::new(0, sender, PLACES.try_acquire().unwrap(), Instant::now());
        worker.start(Request::new([5; 40], 500), job);
        worker.step().unwrap();
        assert_eq!((worker.scheduler.usage().held_pages, client.len()), (2, 1));

        drop(interest);
        worker.step().unwrap();

        assert_eq!(
            (
                worker.scheduler.usage().held_pages,
                PLACES.available_permits()
            ),
            (0, 1)
        );
    }
}
