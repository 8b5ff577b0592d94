//! Holds the engine and the models, and turns a batch into graphs and replays.

use std::collections::HashSet;

use super::model::{Graph, Model};
use super::state::Pending;
use crate::model::layers::Launch;
use crate::model::schedule::Batch;
use crate::{Communicator, Counters, Device, EagerReason, Engine, EngineOptions, Error, Result};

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

pub(crate) struct Executor {
    pub engine: Engine<Graph>,
    pub mode: Mode,
    pub models: Vec<Model>,
    /// If the models are split over ranks.
    communicator: Option<Communicator>,
    /// Those that some rank failed to capture, and that all therefore run eagerly.
    eager_graphs: HashSet<Graph>,
    /// How often those have run, which the engine does not see.
    fallbacks: u64,
}

impl Executor {
    #[expect(
        clippy::field_reassign_with_default,
        reason = "the decoder uses the engine as another crate must"
    )]
    pub fn new(device: &Device, max_graphs: usize) -> Result<Self> {
        let mut options = EngineOptions::default();
        options.max_entries = max_graphs;
        Ok(Self {
            engine: Engine::with_options(&device.stream()?, &options)?,
            mode: Mode::default(),
            models: Vec::new(),
            communicator: None,
            eager_graphs: HashSet::new(),
            fallbacks: 0,
        })
    }

    /// Queues one step of a model, and a read of what its sampled rows choose.
    pub fn run(&mut self, model: usize, batch: &Batch) -> Result<Pending> {
        (self.models[model].state).describe(self.engine.stream(), batch)?;
        for graph in self.models[model].graphs_of(batch) {
            self.launch(graph)?;
        }
        self.models[model].state.read(self.engine.stream(), batch)
    }

    /// Replays a graph, which is captured the first time.
    pub fn launch(&mut self, graph: Graph) -> Result<()> {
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
            .try_for_each(|it| it.warm_up(stream, Some(communicator), is_collective))
    }

    fn issue(&self, graph: &Graph) -> Result<()> {
        let (stream, communicator) = (self.engine.stream(), self.communicator.as_ref());
        (graph.iter())
            .try_for_each(|&(model, part)| self.models[model].issue(stream, communicator, part))
    }
}
