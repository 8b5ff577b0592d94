//! Holds the engine and the models, and turns a batch into graphs and replays.

use std::collections::HashSet;

use super::model::Model;
use super::state::{Pending, State};
use super::steps::{Graph, Steps};
use super::units::Barred;
use crate::model::kernels::ExpertReads;
use crate::model::layers::Launch;
use crate::model::schedule::{Batch, Limits};
use crate::{Communicator, Counters, EagerReason, Engine, Error, Result, Ticket};

/// How a [`Decoder`](crate::model::Decoder) launches its steps. Both ways give the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Captures each bucket once, and replays it.
    #[default]
    Graph,
    /// Launches every kernel by itself.
    Eager,
}

/// The queued reads of a step.
pub(crate) struct Begun {
    /// Of its scored rows, with [`Limits::batch`] of those in each.
    pub scores: Vec<Pending>,
    /// `None` while the step waits for its masks.
    pub choices: Option<Pending>,
}

pub(crate) struct Executor {
    pub engine: Engine<Graph>,
    pub mode: Mode,
    pub limits: Limits,
    /// The model, and then any draft model.
    pub models: Vec<Model>,
    pub speculation_fault: Option<String>,
    pub barred: Barred,
    pub(super) state: State,
    /// If the models are split over ranks.
    communicator: Option<Communicator>,
    /// Those that some rank failed to capture, and that all therefore run eagerly.
    eager_graphs: HashSet<Graph>,
    /// How often those have run, which the engine does not see.
    fallbacks: u64,
}

impl Executor {
    pub(super) fn new(
        engine: Engine<Graph>,
        limits: Limits,
        state: State,
        models: Vec<Model>,
        speculation_fault: Option<String>,
        barred: Barred,
    ) -> Self {
        Self {
            engine,
            mode: Mode::default(),
            limits,
            models,
            speculation_fault,
            barred,
            state,
            communicator: None,
            eager_graphs: HashSet::new(),
            fallbacks: 0,
        }
    }

    /// Queues a step as far as it needs no masks.
    pub fn begin(&mut self, batch: &Batch) -> Result<Begun> {
        self.state.describe(self.engine.stream(), batch)?;
        let mut scores = Vec::new();
        if let Some(prefill) = self.steps().prefill(batch.into()) {
            self.launch(prefill)?;
            for rows in batch.scored.chunks(self.limits.batch) {
                self.state.describe_scored(self.engine.stream(), rows)?;
                for graph in self.steps().scoring(rows.len()) {
                    self.launch(graph)?;
                }
                scores.push(self.state.read(self.engine.stream(), true)?);
            }
            self.state.sampled.set(&batch.sampled_rows)?;
        }
        if let Some(body) = self.steps().body(batch.into()) {
            self.launch(body)?;
        }
        let choices = (!batch.is_masked).then(|| self.finish(batch, &[]));
        Ok(Begun {
            scores,
            choices: choices.transpose()?,
        })
    }

    /// Queues the rest of that step, and a read of what its sampled rows choose. `masks` are as the
    /// kernels read them, or empty if no row has a grammar.
    pub fn finish(&mut self, batch: &Batch, masks: &[u32]) -> Result<Pending> {
        if !masks.is_empty() {
            (self.engine.stream()).write(&self.state.masks.view(..masks.len())?, masks)?;
        }
        for graph in self.steps().ending(batch.into()) {
            self.launch(graph)?;
        }
        self.state.read(self.engine.stream(), batch.top_logprobs)
    }

    /// Queues a read of the first `vocab_size` logits of one of the last step's sampled rows.
    pub fn read_logits(&self, index: usize, vocab_size: usize) -> Result<Ticket<f32>> {
        let (model, first) = (&self.models[0], index * self.state.vocab_pitch);
        let logits = model.buffer(&model.plan.resources.logits).cast()?;
        (self.engine.stream()).read(&logits.view(first..first + vocab_size)?)
    }

    /// Every graph that a step can have, with those for prompts first and those for masks last.
    pub fn graphs(&self) -> Vec<Graph> {
        self.steps().all(&self.limits)
    }

    /// Waits for the steps that are queued.
    pub fn expert_reads(&self) -> Result<ExpertReads> {
        Ok(self
            .engine
            .stream()
            .read(&self.state.expert_reads)?
            .wait()?[0])
    }

    /// Replays a graph, which is captured the first time.
    pub(super) fn launch(&mut self, graph: Graph) -> Result<()> {
        if self.mode == Mode::Eager {
            return self.issue(&graph);
        }
        match self.engine.replay(graph.clone()) {
            Err(Error::NotCaptured) => self.prepare(&graph)?,
            outcome => return outcome,
        }
        if self.eager_graphs.contains(&graph) {
            self.fallbacks += 1;
            return self.issue(&graph);
        }
        self.engine.replay(graph)
    }

    /// Captures a graph, unless the engine has it or the ranks have given up on it.
    pub fn prepare(&mut self, graph: &Graph) -> Result<()> {
        if self.engine.contains(graph.clone())? || self.eager_graphs.contains(graph) {
            return Ok(());
        }
        let Some(communicator) = &self.communicator else {
            return self.engine.capture(graph.clone(), || self.issue(graph));
        };
        if !communicator.capture(&self.engine, graph.clone(), || self.issue(graph))? {
            tracing::warn!(?graph, "a rank has no graph, so all run this step eagerly");
            self.eager_graphs.insert(graph.clone());
        }
        Ok(())
    }

    /// The engine's counters, with the steps that the ranks have run eagerly.
    pub fn counters(&self) -> Result<Counters> {
        let mut counters = self.engine.counters()?;
        if self.fallbacks > 0 {
            *counters
                .eager
                .entry(EagerReason::CaptureFailed)
                .or_default() += self.fallbacks;
        }
        Ok(counters)
    }

    /// Gives the collectives their communicator. All ranks call it, once they have loaded.
    pub fn connect(&mut self, communicator: &Communicator) -> Result<()> {
        self.communicator = Some(communicator.clone());
        let is_collective = |it: &Launch| matches!(it, Launch::AllReduce(_) | Launch::AllGather(_));
        let stream = self.engine.stream();
        (self.models.iter())
            .try_for_each(|it| it.warm_up(stream, Some(communicator), &self.state, is_collective))
    }

    fn issue(&self, graph: &Graph) -> Result<()> {
        let (stream, communicator) = (self.engine.stream(), self.communicator.as_ref());
        (graph.iter()).try_for_each(|&(model, part)| {
            self.models[model].issue(stream, communicator, &self.state, part)
        })
    }

    pub(super) fn steps(&self) -> Steps<'_> {
        let drafter = self.models.iter().find(|it| it.drafts);
        Steps {
            plan: &self.models[0].plan,
            drafter: drafter.map(|it| (it.number, &it.plan)),
        }
    }
}
