//! The graphs that a step replays, which are lists of the models' parts.

use std::collections::HashSet;
use std::iter::repeat_n;

use smallvec::{SmallVec, smallvec};

use crate::model::layers::{Part, Plan};
use crate::model::schedule::{Batch, Drafter, Limits, Round};

/// What a graph holds, which is also its bucket: parts of any of an executor's models, each with its
/// model's number.
pub(crate) type Graph = SmallVec<[(usize, Part); 4]>;

/// All of a batch that its graphs depend on.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    rows: usize,
    sampled: usize,
    context: usize,
    cutoff: bool,
    top_logprobs: bool,
    is_masked: bool,
    round: Option<Round>,
}

impl From<&Batch> for Shape {
    fn from(batch: &Batch) -> Self {
        Self {
            rows: batch.rows.len(),
            sampled: batch.sampled_rows.len(),
            context: batch.context,
            cutoff: batch.cutoff,
            top_logprobs: batch.top_logprobs,
            is_masked: batch.is_masked,
            round: batch.round,
        }
    }
}

impl Shape {
    fn has_prompt(self) -> bool {
        self.rows > self.sampled
    }
}

/// A step is its [`prefill`](Self::prefill), any [`scoring`](Self::scoring), its [`body`](Self::body)
/// and its [`ending`](Self::ending).
pub(super) struct Steps<'a> {
    pub plan: &'a Plan,
    /// The number and the plan of the model that drafts: a draft model, or the first by its draft head.
    pub drafter: Option<(usize, &'a Plan)>,
}

impl Steps<'_> {
    /// If the step has a prompt, this takes all its rows up to the last attention.
    pub fn prefill(&self, shape: Shape) -> Option<Graph> {
        (shape.has_prompt()).then(|| self.own([Part::Prefill { rows: shape.rows }]))
    }

    /// Finishes so many of those rows, for the log-probabilities of the tokens after them.
    pub fn scoring(&self, rows: usize) -> [Graph; 2] {
        [self.gathering(rows), self.own([Part::Score { rows }])]
    }

    /// Makes any drafts, and the logits of the sampled rows. With no masks it also chooses.
    pub fn body(&self, shape: Shape) -> Option<Graph> {
        let mut graph = match shape.has_prompt() {
            true => (shape.sampled > 0).then(|| self.gathering(shape.sampled))?,
            false => self.decoding(shape),
        };
        if !shape.is_masked {
            graph.extend(self.choosing(shape));
        }
        Some(graph)
    }

    /// What is left after the body.
    pub fn ending(&self, shape: Shape) -> SmallVec<[Graph; 4]> {
        let mut graphs = SmallVec::from_iter(shape.is_masked.then(|| self.choosing(shape)));
        if shape.has_prompt() {
            let follow = self.of_drafter(Part::FollowPrefill { rows: shape.rows });
            graphs.extend(follow.map(|it| smallvec![it]));
        }
        if shape.top_logprobs {
            let rows = shape.sampled;
            graphs.push(self.own([Part::TopLogprobs { rows }]));
        }
        graphs
    }

    fn gathering(&self, rows: usize) -> Graph {
        self.own([Part::Gather { rows }, Part::Logits { rows }])
    }

    fn decoding(&self, shape: Shape) -> Graph {
        let (rows, context) = (shape.rows, shape.context);
        let mut graph = match shape.round.map(|it| (it.drafter, it.drafts)) {
            None => Graph::new(),
            Some((Drafter::Ngram, _)) => self.own([Part::Ngram { rows }]),
            Some((Drafter::Model, drafts)) => {
                let rows = rows / (drafts + 1);
                let draft = self.of_drafter(Part::Draft { rows, context });
                repeat_n(draft, drafts).flatten().collect()
            }
        };
        let layers = match shape.round {
            None => Part::Decode { rows, context },
            Some(_) => Part::Verify { rows, context },
        };
        graph.extend(self.own([layers, Part::Logits { rows }]));
        graph
    }

    /// Chooses the sampled rows' tokens, and shows a decode step to the drafter.
    fn choosing(&self, shape: Shape) -> Graph {
        let (rows, context, cutoff) = (shape.sampled, shape.context, shape.cutoff);
        let mut graph = self.own([match shape.round {
            None => Part::Choose { rows, cutoff },
            Some(_) => Part::Accept { rows, cutoff },
        }]);
        if !shape.has_prompt() {
            graph.extend(self.of_drafter(Part::Follow { rows, context }));
        }
        graph
    }

    fn own<const N: usize>(&self, parts: [Part; N]) -> Graph {
        Graph::from_iter(parts.map(|it| (0, self.plan.fitting(it))))
    }

    fn of_drafter(&self, part: Part) -> Option<(usize, Part)> {
        (self.drafter).map(|(number, plan)| (number, plan.fitting(part)))
    }

    /// Every graph that a step can have: those for prompts, those of plain steps by rows, those of
    /// rounds, and then those that only masks and scoring need.
    pub fn all(&self, limits: &Limits) -> Vec<Graph> {
        let shape = |rows, sampled, round| Shape {
            rows,
            sampled,
            round,
            top_logprobs: sampled > 0,
            ..Shape::default()
        };
        let rungs =
            |rows_of: fn(&Part) -> Option<usize>| self.plan.parts.keys().filter_map(rows_of);
        let prompts = rungs(|it| match *it {
            Part::Prefill { rows } => Some(rows),
            _ => None,
        });
        let batches = 1..=limits.batch;
        // One row more than those sampled makes it a step with a prompt.
        let plain = (batches.clone()).flat_map(|it| [shape(it, it, None), shape(it + 1, it, None)]);
        let rounds = batches.flat_map(|sequences| {
            limits.drafting.rounds(sequences).map(move |round| {
                let rows = sequences * (round.drafts + 1);
                shape(rows, rows, Some(round))
            })
        });
        let shapes = (prompts.map(|rows| shape(rows, 0, None)))
            .chain(plain.filter(|it| it.rows <= self.plan.prefill_rows.max(it.sampled)))
            .chain(rounds);
        let (contexts, mut seen) = (self.plan.bounds.contexts(), HashSet::new());
        let variants = |shape| {
            let each = contexts.iter().flat_map(|&it| [(it, false), (it, true)]);
            each.map(move |(context, cutoff)| Shape {
                context,
                cutoff,
                ..shape
            })
        };
        let shapes = Vec::from_iter(shapes.flat_map(variants));
        let masked = shapes.iter().map(|&it| Shape {
            is_masked: it.sampled > 0,
            ..it
        });
        let graphs = (shapes.iter().copied().chain(masked))
            .flat_map(|it| {
                (self.prefill(it).into_iter().chain(self.body(it))).chain(self.ending(it))
            })
            .chain((1..=limits.batch).flat_map(|rows| self.scoring(rows)));
        graphs.filter(|it| seen.insert(it.clone())).collect()
    }
}
