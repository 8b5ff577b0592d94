//! The launches of every step that a model can take.

use std::collections::BTreeMap;

use super::builder::{Builder, Pass, Resources, Routes, ToBlas};
use super::launch::{Gemm, Launch, Operand};
use super::share::Share;
use super::{head, round};
use crate::Ladder;
use crate::model::kernels::{Catalog, GROUP_ROWS, Picking, Target};

/// A matrix unit takes eight rows at the price of two, so there is nothing between 1 and 8.
pub(crate) const DECODE_LADDER: [usize; 7] = [1, 8, 16, 32, 64, 128, 256];
pub(crate) const PREFILL_LADDER: [usize; 11] = [
    64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, GROUP_ROWS,
];
/// With more rows, a step is bound by arithmetic, and a refused draft is no longer cheap.
pub(crate) const MOST_ROUND_ROWS: usize = 64;

/// A run of launches, for up to so many rows. A graph is made of one or more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Part {
    /// Takes the last rows of sequences of up to `context` tokens through the last attention.
    Decode { rows: usize, context: usize },
    /// The same for a step that has chunks of prompts.
    Prefill { rows: usize },
    /// Takes over that step's sampled rows.
    Gather { rows: usize },
    /// Finishes the layers, and makes the logits.
    Logits { rows: usize },
    /// Chooses tokens. With `cutoff`, some row has a top-k, a top-p or a min-p.
    Choose { rows: usize, cutoff: bool },
    /// Follows a step in which some row wants its likeliest tokens.
    TopLogprobs { rows: usize },
    /// In place of those two, gives the log-probabilities of a prompt's own tokens.
    Score { rows: usize },
    /// Makes all the drafts of a round from each sequence's own text.
    Ngram { rows: usize },
    /// Has a draft model or a draft head make one more draft for each sequence.
    Draft { rows: usize, context: usize },
    /// A round's `Decode`.
    Verify { rows: usize, context: usize },
    /// A round's `Choose`, which also keeps the drafts that were right.
    Accept { rows: usize, cutoff: bool },
    /// Shows a draft model or a draft head the rows of a `Decode` or a `Verify`, once they have chosen.
    Follow { rows: usize, context: usize },
    /// The same for a `Prefill`.
    FollowPrefill { rows: usize },
}

impl Part {
    /// What it has room for besides its rows: a context, or a cutoff.
    fn extent(self) -> usize {
        match self {
            Self::Decode { context, .. }
            | Self::Draft { context, .. }
            | Self::Verify { context, .. }
            | Self::Follow { context, .. } => context,
            Self::Choose { cutoff, .. } | Self::Accept { cutoff, .. } => cutoff.into(),
            _ => 0,
        }
    }
}

/// The steps that a plan must have room for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub batch: usize,
    pub step_tokens: usize,
    /// Contexts up to this length share a graph.
    pub shortest_context: usize,
    pub context: usize,
    /// The most rows in a round, or 0 if there are none.
    pub round_rows: usize,
    /// See [`round::emit_accept`].
    pub forced_mean: Option<f32>,
    /// For a draft model, the rows in a tile of its target's prefill attention. Otherwise 1.
    pub tile_tokens: usize,
}

impl Bounds {
    /// The lengths of the contexts that have parts of their own.
    pub fn contexts(&self) -> Vec<usize> {
        let ladder = Ladder::powers_of_two(self.shortest_context as u32, self.context as u32);
        ladder.rungs().map(|it| it as usize).collect()
    }

    /// Those of every plan for a model of this context at once.
    pub fn widest(context: usize) -> Self {
        Self {
            batch: DECODE_LADDER[DECODE_LADDER.len() - 1],
            step_tokens: GROUP_ROWS,
            shortest_context: 1,
            context,
            round_rows: MOST_ROUND_ROWS,
            forced_mean: None,
            tile_tokens: 1,
        }
    }
}

pub(crate) struct Plan {
    pub parts: BTreeMap<Part, Vec<Launch>>,
    /// What those are to be replaced by, if there is a BLAS.
    pub blas_parts: BTreeMap<Part, Vec<Launch>>,
    pub resources: Resources,
    target: Target,
    pub bounds: Bounds,
    /// The rows of the largest parts.
    pub decode_rows: usize,
    pub prefill_rows: usize,
}

/// The rungs as far as the first that holds `size`.
fn rungs_up_to(ladder: &[usize], size: usize) -> &[usize] {
    &ladder[..=ladder.partition_point(|rung| *rung < size)]
}

/// The rows of the parts that decode, and of those that take prompts.
fn ladders(share: &Share, target: Target, bounds: Bounds) -> [Vec<usize>; 2] {
    let mut decode = DECODE_LADDER.to_vec();
    decode.retain(|&rows| target.fuses(share.needs.sizes, rows) || rows >= PREFILL_LADDER[0]);
    [
        rungs_up_to(&decode, bounds.batch.max(bounds.round_rows)).to_vec(),
        rungs_up_to(&PREFILL_LADDER, bounds.step_tokens).to_vec(),
    ]
}

impl Plan {
    pub fn new(share: &Share, target: Target, bounds: Bounds, may_use_blas: bool) -> Self {
        let sizes = share.needs.sizes;
        let [decode, prefill] = ladders(share, target, bounds);
        let mut plan = Self {
            parts: BTreeMap::new(),
            blas_parts: BTreeMap::new(),
            resources: Resources {
                catalog: Catalog::new(sizes),
                scratch: Vec::new(),
                tile_tokens: bounds.tile_tokens,
                most_tiles: 1,
                most_runs: None,
                logits: Operand::Null,
            },
            target,
            bounds,
            decode_rows: decode[decode.len() - 1],
            prefill_rows: prefill[prefill.len() - 1],
        };
        plan.parts = plan.lower(share, ToBlas::None);
        let suits_blas =
            !sizes.is_packed && target.input(sizes, PREFILL_LADDER[0]) == sizes.weight_type;
        if may_use_blas && suits_blas {
            plan.lower_with_blas(share, ToBlas::All);
        }
        plan
    }

    /// Takes all but `chosen` back from BLAS. Each product has been planned both ways, so this
    /// needs no new kernel or scratch, and those may have been loaded.
    pub fn limit_blas_to(&mut self, share: &Share, chosen: &[Gemm]) {
        self.lower_with_blas(share, ToBlas::Only(chosen));
    }

    fn lower_with_blas(&mut self, share: &Share, to_blas: ToBlas<'_>) {
        self.blas_parts = self.lower(share, to_blas);
        (self.blas_parts).retain(|part, launches| self.parts[part] != *launches);
    }

    fn lower(&mut self, share: &Share, to_blas: ToBlas<'_>) -> BTreeMap<Part, Vec<Launch>> {
        let (target, bounds) = (self.target, self.bounds);
        let builder = Builder {
            needs: &share.needs,
            sizes: share.needs.sizes,
            target,
            rows: 0,
            pass: Pass::Decode { context: 0 },
            resources: &mut self.resources,
            launches: Vec::new(),
            to_blas,
            squares: None,
            routes: Routes::NONE,
            beside: None,
            has_shared_split: false,
        };
        let lowering = Lowering {
            share,
            builder,
            bounds,
            parts: BTreeMap::new(),
        };
        let [decode, prefill] = ladders(share, target, bounds);
        lowering.all([&decode, &prefill])
    }

    /// The smallest part of the same kind that has room for `part`.
    pub fn fitting(&self, part: Part) -> Part {
        let mut larger = self.parts.range(part..).map(|it| *it.0);
        let found = larger.find(|it| it.extent() >= part.extent());
        found.expect("every step is within the plan's bounds")
    }
}

struct Lowering<'a> {
    share: &'a Share,
    builder: Builder<'a>,
    bounds: Bounds,
    parts: BTreeMap<Part, Vec<Launch>>,
}

impl Lowering<'_> {
    fn all(mut self, [decode, prefill]: [&[usize]; 2]) -> BTreeMap<Part, Vec<Launch>> {
        let (share, batch) = (self.share, self.bounds.batch);
        let is_target = !share.needs.is_draft;
        let up_to = |rows| rungs_up_to(decode, rows).last().copied().unwrap_or(0);
        let round_rows = self.bounds.round_rows;
        for &rows in decode {
            self.builder.rows = rows;
            if is_target {
                self.endings(rows);
            }
            if is_target && rows <= up_to(batch) {
                self.plain_step(rows);
            }
            if is_target && rows > 1 && rows <= up_to(round_rows) {
                self.round(rows);
            }
            if share.drafts() && rows <= up_to(batch.min(round_rows / 2)) {
                let part = |context| (Part::Draft { rows, context }, Pass::Decode { context });
                self.by_context(part, |it| share.emit_draft(it, batch));
            }
            if share.drafts() {
                let pass = |context| Pass::Verify { context, batch };
                let part = |context| (Part::Follow { rows, context }, pass(context));
                self.by_context(part, |it| share.emit_follow(it, batch));
            }
        }
        for &rows in prefill {
            self.builder.rows = rows;
            let pass = Pass::Prefill { batch };
            if is_target {
                self.add(Part::Prefill { rows }, pass, |it| share.emit_body(it));
            }
            if share.drafts() {
                let part = Part::FollowPrefill { rows };
                self.add(part, pass, |it| share.emit_follow(it, batch));
            }
        }
        self.parts
    }

    /// What plain steps and rounds have in common.
    fn endings(&mut self, rows: usize) {
        let (share, pass) = (self.share, Pass::Decode { context: 0 });
        self.add(Part::Logits { rows }, pass, |it| share.emit_tail(it));
        self.add(Part::TopLogprobs { rows }, pass, head::emit_top_logprobs);
    }

    fn plain_step(&mut self, rows: usize) {
        let (share, pass) = (self.share, Pass::Decode { context: 0 });
        let part = |context| (Part::Decode { rows, context }, Pass::Decode { context });
        self.by_context(part, |it| share.emit_body(it));
        self.add(Part::Gather { rows }, pass, |it| {
            share.emit_gather(it, PREFILL_LADDER[0]);
        });
        self.add(Part::Score { rows }, pass, |it| {
            head::emit_choice(it, Picking::Given, false);
            head::emit_top_logprobs(it);
        });
        for cutoff in [false, true] {
            self.add(Part::Choose { rows, cutoff }, pass, |it| {
                head::emit_choice(it, Picking::Next, cutoff);
            });
        }
    }

    fn round(&mut self, rows: usize) {
        let (share, forced_mean) = (self.share, self.bounds.forced_mean);
        let batch = self.bounds.batch.min(rows / 2);
        let pass = |context| Pass::Verify { context, batch };
        self.add(Part::Ngram { rows }, pass(0), |it| {
            round::emit_ngram(it, batch)
        });
        let part = |context| (Part::Verify { rows, context }, pass(context));
        self.by_context(part, |it| share.emit_body(it));
        for cutoff in [false, true] {
            self.add(Part::Accept { rows, cutoff }, pass(0), |it| {
                head::emit_choice(it, Picking::Verdict, cutoff);
                round::emit_accept(it, batch, forced_mean);
                share.emit_commit(it);
            });
        }
    }

    fn add(&mut self, part: Part, pass: Pass, emit: impl Fn(&mut Builder)) {
        (self.builder.pass, self.builder.squares) = (pass, None);
        emit(&mut self.builder);
        (self.parts).insert(part, std::mem::take(&mut self.builder.launches));
    }

    /// Contexts with the same launches share the part of the longest.
    fn by_context(&mut self, part: impl Fn(usize) -> (Part, Pass), emit: impl Fn(&mut Builder)) {
        let mut shorter = None;
        for (part, pass) in self.bounds.contexts().into_iter().map(part) {
            self.add(part, pass, &emit);
            if let Some(shorter) = shorter.replace(part)
                && self.parts[&shorter] == self.parts[&part]
            {
                self.parts.remove(&shorter);
            }
        }
    }
}
