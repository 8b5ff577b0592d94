//! Which kernels make up each step that a decoder can take. It needs no device.

use super::options::Limits;
use crate::Ladder;
use crate::model::Config;
use crate::model::kernels::{
    Catalog, Epilogue, Planned, Product, Sizes, Spec, Target, gate, rotate, sample,
};

/// A matrix unit takes eight rows at the price of two, so there is nothing between 1 and 8.
pub(super) const DECODE_LADDER: [usize; 7] = [1, 8, 16, 32, 64, 128, 256];
pub(super) const PREFILL_LADDER: [usize; 11] =
    [64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096];
/// Contexts up to this length share a graph.
pub(super) const SHORTEST_CONTEXT: u32 = 256;

/// The kernels that take a number of rows through the model, apart from attention.
pub(super) struct Pass {
    pub rows: usize,
    pub embed: Planned,
    pub products: Products,
}

pub(super) enum Products {
    Fused(Fused),
    Unfused(Unfused),
}

/// For few rows: each product does the work around it in its epilogue.
pub(super) struct Fused {
    pub qkv: Planned,
    /// Only for models that normalise each head, which no epilogue sees whole.
    pub rotate: Option<Planned>,
    pub out: Planned,
    pub gate_up: Planned,
    pub down: Planned,
    pub head: Planned,
    /// The sums of squares that `out` and `down` leave for each row.
    pub parts: usize,
}

/// For many rows: plain products, which BLAS can take, with small kernels between them.
pub(super) struct Unfused {
    pub qkv: Linear,
    pub rotate: Planned,
    pub out: Linear,
    pub add_norm: Planned,
    pub gate_up: Linear,
    /// Follows BLAS. Our own product gates by itself.
    pub gate: Planned,
    pub down: Linear,
    pub head: Linear,
}

/// A product on our own tiled kernel.
pub(super) struct Linear {
    pub kernel: Planned,
    pub outputs: usize,
    pub columns: usize,
    pub splits: usize,
}

/// A step in which every row is the last of its sequence. It also ends a prefill step.
pub(super) struct DecodePlan {
    pub pass: Pass,
    /// By the longest context that each serves, ascending.
    pub attention: Vec<(usize, Planned)>,
    pub most_splits: usize,
    pub gather: Planned,
    pub cutoff: Planned,
    pub pick: Planned,
}

/// A step with a chunk of a prompt in it, as far as its last attention.
pub(super) struct PrefillPlan {
    pub pass: Pass,
    pub attention: Planned,
}

/// Each list ascends by rows, and its last has room for any step within the limits.
pub(super) struct Plans {
    pub decode: Vec<DecodePlan>,
    pub prefill: Vec<PrefillPlan>,
    /// The rows in a whole tile of prefill attention, and the most tiles in a step.
    pub tile_tokens: usize,
    pub most_tiles: usize,
}

pub(super) struct Planner<'a> {
    pub config: &'a Config,
    pub sizes: Sizes,
    pub target: Target,
    pub limits: Limits,
    pub catalog: &'a mut Catalog,
}

/// The rungs as far as the first that holds `size`.
fn rungs_up_to(ladder: &[usize], size: usize) -> Vec<usize> {
    ladder[..=ladder.partition_point(|rung| *rung < size)].to_vec()
}

impl Planner<'_> {
    pub fn plan(mut self, shortest_context: u32) -> Plans {
        let (sizes, target, limits) = (self.sizes, self.target, self.limits);
        let contexts = Ladder::powers_of_two(shortest_context, limits.context as u32);
        let mut decode_ladder = DECODE_LADDER.to_vec();
        decode_ladder.retain(|rows| target.fuses(sizes, *rows) || *rows >= PREFILL_LADDER[0]);
        let decode = rungs_up_to(&decode_ladder, limits.batch).into_iter();
        let decode = decode.map(|rows| self.decode(rows, &contexts)).collect();

        let attention = target.prefill_attention(sizes, PREFILL_LADDER[0]);
        // Each sequence can leave one tile short.
        let tiles = |rows: usize| rows.min(rows / attention.tokens + limits.batch);
        let rungs = rungs_up_to(&PREFILL_LADDER, limits.step_tokens);
        let prefill = |&rows: &usize| {
            let grid = [sizes.heads / attention.heads, 1, tiles(rows)];
            PrefillPlan {
                pass: self.unfused(rows),
                attention: self.catalog.plan(Spec::Attention(attention), grid),
            }
        };
        Plans {
            decode,
            prefill: rungs.iter().map(prefill).collect(),
            tile_tokens: attention.tokens,
            most_tiles: tiles(rungs[rungs.len() - 1]),
        }
    }

    fn decode(&mut self, rows: usize, contexts: &Ladder) -> DecodePlan {
        let (sizes, target) = (self.sizes, self.target);
        let pass = match target.fuses(sizes, rows) {
            true => self.fused(rows),
            false => self.unfused(rows),
        };
        let (mut attention, mut most_splits) = (Vec::new(), 1);
        for context in contexts.rungs().map(|it| it as usize) {
            let kernel = target.decode_attention(sizes, rows, context);
            let splits = target.context_splits(&kernel, sizes, rows, context);
            let grid = [sizes.heads / kernel.heads, splits, rows];
            attention.push((context, self.catalog.plan(Spec::Attention(kernel), grid)));
            most_splits = most_splits.max(splits);
        }
        let gather = Spec::Gather {
            from: target.input(sizes, PREFILL_LADDER[0]),
            to: target.input(sizes, rows),
        };
        DecodePlan {
            pass,
            attention,
            most_splits,
            gather: self.catalog.plan(gather, [rows, 1, 1]),
            cutoff: self.catalog.plan(Spec::Cutoff, [rows, 1, 1]),
            pick: (self.catalog).plan(Spec::Pick, [sample::pick_blocks(sizes), rows, 1]),
        }
    }

    fn fused(&mut self, rows: usize) -> Pass {
        let (config, sizes, target) = (self.config, self.sizes, self.target);
        let hidden = sizes.hidden_pitch;
        let product = |epilogue, shape, bias, parts| {
            let mut product = target.product(sizes, rows, epilogue, shape);
            (product.bias, product.parts) = (bias, parts);
            product
        };
        let out = product(
            Epilogue::Residual,
            [hidden, sizes.attended_pitch],
            config.out_bias,
            0,
        );
        let down = product(Epilogue::Residual, [hidden, sizes.mlp_pitch], false, 0);
        let after_qkv = match config.qk_norm {
            true => Epilogue::Plain,
            false => Epilogue::Rotate,
        };
        let qkv = product(
            after_qkv,
            [sizes.joined_pitch, hidden],
            config.qkv_bias,
            down.blocks(),
        );
        let gate_up = product(
            Epilogue::Gate,
            [2 * sizes.mlp_pitch, hidden],
            false,
            out.blocks(),
        );
        let head = product(
            Epilogue::Plain,
            [sizes.vocab_pitch, hidden],
            false,
            down.blocks(),
        );

        let mut plan = |it: Product| self.catalog.plan(Spec::Product(it), [it.blocks(), 1, 1]);
        let fused = Fused {
            qkv: plan(qkv),
            out: plan(out),
            gate_up: plan(gate_up),
            down: plan(down),
            head: plan(head),
            rotate: config.qk_norm.then(|| self.rotate(rows)),
            parts: out.blocks().max(down.blocks()),
        };
        Pass {
            rows,
            embed: self.embed(rows, down.blocks()),
            products: Products::Fused(fused),
        }
    }

    fn unfused(&mut self, rows: usize) -> Pass {
        let (sizes, target) = (self.sizes, self.target);
        let (hidden, input) = (sizes.hidden_pitch, target.input(sizes, rows));
        let mut linear = |epilogue, shape @ [outputs, columns]: [usize; 2]| {
            let matmul = target.matmul(sizes, rows, outputs, epilogue == Epilogue::Gate);
            let splits = match epilogue {
                // The kernels that follow these add the splits up.
                Epilogue::Rotate | Epilogue::Residual => target.column_splits(&matmul, rows, shape),
                Epilogue::Gate | Epilogue::Plain => 1,
            };
            let grid = matmul.grid(rows, outputs, splits);
            Linear {
                kernel: self.catalog.plan(Spec::Matmul(matmul), grid),
                outputs,
                columns,
                splits,
            }
        };
        let unfused = Unfused {
            qkv: linear(Epilogue::Rotate, [sizes.joined_pitch, hidden]),
            out: linear(Epilogue::Residual, [hidden, sizes.attended_pitch]),
            gate_up: linear(Epilogue::Gate, [2 * sizes.mlp_pitch, hidden]),
            down: linear(Epilogue::Residual, [hidden, sizes.mlp_pitch]),
            head: linear(Epilogue::Plain, [sizes.vocab_pitch, hidden]),
            rotate: self.rotate(rows),
            add_norm: self.catalog.plan(Spec::AddNorm(input), [rows, 1, 1]),
            gate: (self.catalog).plan(Spec::Gate(input), gate::grid(sizes, rows)),
        };
        Pass {
            rows,
            embed: self.embed(rows, 0),
            products: Products::Unfused(unfused),
        }
    }

    fn embed(&mut self, rows: usize, parts: usize) -> Planned {
        let input = self.target.input(self.sizes, rows);
        (self.catalog).plan(Spec::Embed { input, parts }, [rows, 1, 1])
    }

    fn rotate(&mut self, rows: usize) -> Planned {
        (self.catalog).plan(Spec::Rotate, rotate::grid(self.sizes, rows))
    }
}
