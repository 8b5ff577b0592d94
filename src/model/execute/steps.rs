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
            round: batch.round,
        }
    }
}

pub(super) struct Steps<'a> {
    pub plan: &'a Plan,
    /// The number and the plan of the model that drafts: a draft model, or the first by its draft head.
    pub drafter: Option<(usize, &'a Plan)>,
}

impl Steps<'_> {
    pub fn of(&self, shape: Shape) -> SmallVec<[Graph; 4]> {
        let mut graphs = match shape.rows > shape.sampled {
            true => self.with_prompt(shape),
            false => smallvec![self.decode(shape)],
        };
        if shape.top_logprobs {
            let rows = shape.sampled;
            graphs.push(self.own([Part::TopLogprobs { rows }]));
        }
        graphs
    }

    /// One graph takes all rows up to the last attention, and another finishes the sampled rows.
    fn with_prompt(&self, shape: Shape) -> SmallVec<[Graph; 4]> {
        let (rows, cutoff) = (shape.sampled, shape.cutoff);
        let mut graphs: SmallVec<_> = smallvec![self.own([Part::Prefill { rows: shape.rows }])];
        if rows > 0 {
            graphs.push(self.own([
                Part::Gather { rows },
                Part::Logits { rows },
                Part::Choose { rows, cutoff },
            ]));
        }
        let follow = self.of_drafter(Part::FollowPrefill { rows: shape.rows });
        graphs.extend(follow.map(|it| smallvec![it]));
        graphs
    }

    /// One graph has it all, with any drafts and their acceptance.
    fn decode(&self, shape: Shape) -> Graph {
        let (rows, context, cutoff) = (shape.rows, shape.context, shape.cutoff);
        let mut graph = match shape.round.map(|it| (it.drafter, it.drafts)) {
            None => Graph::new(),
            Some((Drafter::Ngram, _)) => self.own([Part::Ngram { rows }]),
            Some((Drafter::Model, drafts)) => {
                let rows = rows / (drafts + 1);
                let draft = self.of_drafter(Part::Draft { rows, context });
                repeat_n(draft, drafts).flatten().collect()
            }
        };
        let (first, last) = match shape.round {
            None => (
                Part::Decode { rows, context },
                Part::Choose { rows, cutoff },
            ),
            Some(_) => (
                Part::Verify { rows, context },
                Part::Accept { rows, cutoff },
            ),
        };
        graph.extend(self.own([first, Part::Logits { rows }, last]));
        graph.extend(self.of_drafter(Part::Follow { rows, context }));
        graph
    }

    fn own<const N: usize>(&self, parts: [Part; N]) -> Graph {
        Graph::from_iter(parts.map(|it| (0, self.plan.fitting(it))))
    }

    fn of_drafter(&self, part: Part) -> Option<(usize, Part)> {
        (self.drafter).map(|(number, plan)| (number, plan.fitting(part)))
    }

    /// Every graph that a step can have: those for prompts, those of plain steps by rows, and then
    /// those of rounds.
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
        let graphs = shapes.flat_map(variants).flat_map(|it| self.of(it));
        graphs.filter(|it| seen.insert(it.clone())).collect()
    }
}
