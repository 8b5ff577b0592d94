//! The launches of every step that a model can take.

use std::collections::BTreeMap;

use super::builder::{Builder, Pass, Resources, Routes};
use super::head;
use super::launch::Launch;
use super::share::Share;
use crate::Ladder;
use crate::model::kernels::{Catalog, GROUP_ROWS, Target};

/// A matrix unit takes eight rows at the price of two, so there is nothing between 1 and 8.
pub(crate) const DECODE_LADDER: [usize; 7] = [1, 8, 16, 32, 64, 128, 256];
pub(crate) const PREFILL_LADDER: [usize; 11] = [
    64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, GROUP_ROWS,
];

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
}

/// The steps that a plan must have room for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub batch: usize,
    pub step_tokens: usize,
    /// Contexts up to this length share a graph.
    pub shortest_context: usize,
    pub context: usize,
}

impl Bounds {
    /// Those of every plan for a model of this context at once.
    pub fn widest(context: usize) -> Self {
        Self {
            batch: DECODE_LADDER[DECODE_LADDER.len() - 1],
            step_tokens: GROUP_ROWS,
            shortest_context: 1,
            context,
        }
    }
}

pub(crate) struct Plan {
    pub parts: BTreeMap<Part, Vec<Launch>>,
    /// What those are to be replaced by, if there is a BLAS.
    pub blas_parts: BTreeMap<Part, Vec<Launch>>,
    pub resources: Resources,
    /// The rows of the largest parts.
    pub decode_rows: usize,
    pub prefill_rows: usize,
}

/// The rungs as far as the first that holds `size`.
fn rungs_up_to(ladder: &[usize], size: usize) -> &[usize] {
    &ladder[..=ladder.partition_point(|rung| *rung < size)]
}

impl Plan {
    pub fn new(share: &Share, target: Target, bounds: Bounds, may_use_blas: bool) -> Self {
        let sizes = share.needs.sizes;
        let mut ladder = DECODE_LADDER.to_vec();
        ladder.retain(|&rows| target.fuses(sizes, rows) || rows >= PREFILL_LADDER[0]);
        let ladders = [
            rungs_up_to(&ladder, bounds.batch),
            rungs_up_to(&PREFILL_LADDER, bounds.step_tokens),
        ];
        let mut resources = Resources {
            catalog: Catalog::new(sizes),
            scratch: Vec::new(),
            tile_tokens: 1,
            most_tiles: 1,
            most_runs: None,
        };
        let mut lower = |has_blas| {
            let builder = Builder {
                needs: &share.needs,
                sizes,
                target,
                rows: 0,
                pass: Pass::Decode { context: 0 },
                resources: &mut resources,
                launches: Vec::new(),
                has_blas,
                squares: None,
                routes: Routes::NONE,
                beside: None,
                has_shared_split: false,
            };
            lower(share, builder, ladders, bounds)
        };
        let parts = lower(false);
        let suits_blas =
            !sizes.is_packed && target.input(sizes, PREFILL_LADDER[0]) == sizes.weight_type;
        let mut blas_parts = match may_use_blas && suits_blas {
            true => lower(true),
            false => BTreeMap::new(),
        };
        blas_parts.retain(|part, launches| parts[part] != *launches);
        Self {
            decode_rows: ladders[0][ladders[0].len() - 1],
            prefill_rows: ladders[1][ladders[1].len() - 1],
            parts,
            blas_parts,
            resources,
        }
    }

    /// The smallest part of the same kind that has room for `part`. A decode part's rows must be
    /// those of a rung.
    pub fn fitting(&self, part: Part) -> Part {
        let found = self.parts.range(part..).next();
        *found.expect("every step is within the plan's bounds").0
    }
}

fn lower(
    share: &Share,
    mut builder: Builder,
    [decode, prefill]: [&[usize]; 2],
    bounds: Bounds,
) -> BTreeMap<Part, Vec<Launch>> {
    let mut parts = BTreeMap::new();
    let mut emit = |rows, pass, emit: &dyn Fn(&mut Builder)| {
        (builder.rows, builder.pass, builder.squares) = (rows, pass, None);
        emit(&mut builder);
        std::mem::take(&mut builder.launches)
    };
    let contexts = Ladder::powers_of_two(bounds.shortest_context as u32, bounds.context as u32);
    for &rows in decode {
        for context in contexts.rungs().map(|it| it as usize) {
            let launches = emit(rows, Pass::Decode { context }, &|it| share.emit_body(it));
            // Contexts with the same launches share the part of the longest.
            parts.retain(|_, shorter| *shorter != launches);
            parts.insert(Part::Decode { rows, context }, launches);
        }
        let mut add = |part, emit_part: &dyn Fn(&mut Builder)| {
            parts.insert(part, emit(rows, Pass::Decode { context: 0 }, emit_part));
        };
        add(Part::Gather { rows }, &|it| {
            share.emit_gather(it, PREFILL_LADDER[0])
        });
        add(Part::Logits { rows }, &|it| share.emit_tail(it));
        for cutoff in [false, true] {
            add(Part::Choose { rows, cutoff }, &|it| {
                head::emit_choice(it, cutoff)
            });
        }
        add(Part::TopLogprobs { rows }, &head::emit_top_logprobs);
    }
    for &rows in prefill {
        let batch = bounds.batch;
        let launches = emit(rows, Pass::Prefill { batch }, &|it| share.emit_body(it));
        parts.insert(Part::Prefill { rows }, launches);
    }
    parts
}
