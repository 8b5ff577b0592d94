//! Hands a task's choices to the worker, and merges their events. Dropping it cancels them.

use std::collections::VecDeque;
use std::time::Instant;

use hipgraph::model::Request;
use tokio::sync::{SemaphorePermit, mpsc, oneshot};

use super::event::{Choice, Event, Usage};
use super::failure::Failure;
use super::metrics::{Metrics, Outcome};
use super::sequence::Sequence;
use super::state::Model;
use super::task::Work;
use super::worker::{Job, Message, Report, Step};

/// What is added to the seed from one choice to the next. It is large, so that requests with the
/// seeds 1, 2, 3 and so on have no choice in common.
const SEED_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Answer {
    pub usage: Usage,
    reports: mpsc::UnboundedReceiver<Report>,
    /// Each choice until it ends, with what keeps its job going. A prompt's choices are neighbours.
    choices: Vec<Option<(Sequence, oneshot::Receiver<()>)>>,
    choices_per_prompt: usize,
    open_choices: usize,
    events: VecDeque<(usize, Event)>,
    arrived: Instant,
    /// `None` once the answer has ended and been counted.
    metrics: Option<&'static Metrics>,
}

impl Answer {
    /// The request has one place already, and takes another for each further choice.
    pub fn start(
        work: Work,
        mut places: SemaphorePermit<'static>,
        arrived: Instant,
        model: &'static Model,
        metrics: &'static Metrics,
    ) -> Result<Self, Failure> {
        places.merge(model.take_places(work.prompts.len() * work.choices - 1)?);
        let (sender, reports) = mpsc::unbounded_channel();
        let (mut usage, mut choices, mut leaders) = (Usage::default(), Vec::new(), Vec::new());
        for (request, form) in &work.prompts {
            usage.prompt_tokens += request.prompt.len();
            let mut jobs: Vec<(Request, Job)> = Vec::new();
            for nth in 0..work.choices as u64 {
                let place = places.split(1).expect("each choice has a place");
                let (job, interest) = Job::new(choices.len(), sender.clone(), place, arrived);
                let sequence = Sequence::new(&work, &request.prompt, form, &model.tokenizer)?;
                choices.push(Some((sequence, interest)));
                let mut request = request.clone();
                request.seed = request.seed.wrapping_add(nth.wrapping_mul(SEED_STEP));
                jobs.push((request, job));
            }
            let (request, mut leader) = jobs.remove(0);
            leader.followers = jobs;
            leaders.push(Message::Start(Box::new((request, leader))));
        }
        for message in leaders {
            // If the worker has ended, the answer finds its channel closed.
            let _ = model.worker.send(message);
        }
        Ok(Self {
            usage,
            reports,
            open_choices: choices.len(),
            choices,
            choices_per_prompt: work.choices,
            events: VecDeque::new(),
            arrived,
            metrics: Some(metrics),
        })
    }

    /// Waits for an event and the number of its choice. Gives `None` after the last, or an error.
    pub async fn next(&mut self) -> Option<Result<(usize, Event), Failure>> {
        while self.events.is_empty() && self.metrics.is_some() {
            let report = self.reports.recv().await.ok_or_else(Failure::stopping);
            if let Err(failure) = report.and_then(|report| self.push(report)) {
                self.end(Outcome::Failed);
                return Some(Err(failure));
            }
        }
        self.events.pop_front().map(Ok)
    }

    /// Waits for all of the answer.
    pub async fn gather(&mut self) -> Result<Vec<Choice>, Failure> {
        let mut choices = Vec::from_iter(self.choices.iter().map(|_| Choice::default()));
        while let Some((choice, event)) = self.next().await.transpose()? {
            choices[choice].push(event);
        }
        Ok(choices)
    }

    fn push(&mut self, (choice, step): Report) -> Result<(), Failure> {
        // The worker may have gone on past a stop string.
        let Some((sequence, _)) = &mut self.choices[choice] else {
            return Ok(());
        };
        let (token, scores) = match step? {
            Step::Prompt(scores) => return Ok(sequence.push_prompt(scores)?),
            Step::Token(token, scores) => (token, scores),
        };
        let usage = &mut self.usage;
        if usage.prefill.is_zero() {
            usage.prefill = self.arrived.elapsed();
        }
        usage.decode = self.arrived.elapsed() - usage.prefill;
        if !sequence.has_begun() && choice % self.choices_per_prompt == 0 {
            usage.cached_tokens += token.reused_tokens;
        }
        let events = sequence.push(token, scores, usage)?;
        if let Some(Event::End(_)) = events.last() {
            self.choices[choice] = None;
            self.open_choices -= 1;
        }
        self.events
            .extend(events.into_iter().map(|it| (choice, it)));
        if self.open_choices == 0 {
            self.end(Outcome::Answered);
        }
        Ok(())
    }

    fn end(&mut self, outcome: Outcome) {
        self.choices.clear();
        if let Some(metrics) = self.metrics.take() {
            metrics.count_request(outcome);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.end(Outcome::Cancelled);
    }
}
