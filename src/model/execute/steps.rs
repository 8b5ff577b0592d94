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
    /// A decode step is one graph, with any drafts and their acceptance. A step with a prompt has one
    /// for all its rows up to the last attention, and one that finishes the sampled rows.
    pub fn of(&self, shape: Shape) -> SmallVec<[Graph; 4]> {
        let Shape {
            sampled: rows,
            context,
            cutoff,
            ..
        } = shape;
        let own = |part| (0, self.plan.fitting(part));
        let drafter = |part| (self.drafter).map(|(number, plan)| (number, plan.fitting(part)));
        let choosing =
            |first, last| Graph::from_iter([first, Part::Logits { rows }, last].map(own));
        let mut graphs = SmallVec::new();
        if shape.rows > rows {
            graphs.push(smallvec![own(Part::Prefill { rows: shape.rows })]);
            if rows > 0 {
                graphs.push(choosing(
                    Part::Gather { rows },
                    Part::Choose { rows, cutoff },
                ));
            }
            graphs
                .extend(drafter(Part::FollowPrefill { rows: shape.rows }).map(|it| smallvec![it]));
        } else {
            let mut graph = match shape.round {
                None => choosing(
                    Part::Decode { rows, context },
                    Part::Choose { rows, cutoff },
                ),
                Some(_) => choosing(
                    Part::Verify { rows, context },
                    Part::Accept { rows, cutoff },
                ),
            };
            if let Some(round) = shape.round {
                let rows_of_draft = rows / (round.drafts + 1);
                let drafts = match round.drafter {
                    Drafter::Ngram => repeat_n(Some(own(Part::Ngram { rows })), 1),
                    Drafter::Model => {
                        let rows = rows_of_draft;
                        repeat_n(drafter(Part::Draft { rows, context }), round.drafts)
                    }
                };
                graph.insert_many(0, drafts.flatten());
            }
            graph.extend(drafter(Part::Follow { rows, context }));
            graphs.push(graph);
        }
        if shape.top_logprobs {
            graphs.push(smallvec![own(Part::TopLogprobs { rows })]);
        }
        graphs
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
