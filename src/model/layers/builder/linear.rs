//! A matrix product and the work that follows it.
//!
//! With few rows the two are *fused*: the product does that work in its epilogue, and a norm takes
//! no kernel. With many, the product is a plain GEMM, by BLAS or our own kernel, and a small kernel
//! follows. So does one wherever an epilogue would not see enough: a whole head, a whole row to
//! normalise, or all ranks' sums.

use super::{Addition, Builder, Pass};
use crate::Rect;
use crate::model::kernels::add_norm::{self, AddNorm};
use crate::model::kernels::epilogue::{self, Epilogue, gating, plain, residual, rotation};
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::gate::{self, Activation, Gate};
use crate::model::kernels::rotate::{self, Rotation};
use crate::model::kernels::{Arguments, Spec, tiled_linear};
use crate::model::layers::launch::Operand::{Null, Number};
use crate::model::layers::launch::{Gemm, Launch, Operand};
use crate::model::layers::needs::Linear;
use crate::model::quant::DType;

/// With fewer rows, reading the weights takes the time, and our own kernel starts on that sooner.
const FEWEST_BLAS_ROWS: usize = 128;
const WORD: usize = size_of::<f32>();

impl Builder<'_> {
    /// Makes the joined heads, normalises those that have `gains`, and applies rope. It stores the
    /// queries, and appends the keys and values to the cache.
    pub fn rotate(
        &mut self,
        qkv: Linear,
        rotation: Rotation,
        gains: Operand,
        queries: Operand,
        (cache, group): (Operand, usize),
    ) {
        let (rows, input, rope) = (self.row_list(group), self.normed(), self.rope());
        if self.is_fused() && gains == Null {
            let targets = rotation::Named {
                rope,
                queries,
                cache,
            };
            return self.fused(qkv, Epilogue::Rotate(rotation), rows, input, targets);
        }
        let (sums, splits) = self.sums(qkv, input, true);
        let args = rotate::Named {
            rows,
            sums,
            splits,
            bias: qkv.bias,
            gains,
            rope,
            queries,
            cache,
        };
        self.launch(Spec::Rotate(rotation), rotation.grid(self.rows), args);
    }

    /// Makes pairs of gate and up, and stores what each gives.
    pub fn gate(&mut self, gate_up: Linear, activation: Activation, output: Operand) {
        let (rows, input) = (self.row_list(0), self.normed());
        if self.is_fused() {
            return self.fused(
                gate_up,
                Epilogue::Gate(activation),
                rows,
                input,
                gating::Named { output },
            );
        }
        if !self.uses_blas() {
            return self.tiled(gate_up, Some(activation), 1, input, output);
        }
        let kernel = Gate {
            input: self.input_type(),
            activation,
            pitch: gate_up.shape[0] / 2,
        };
        let pairs = self.words("sums", gate_up.shape[0] * kernel.input.bytes() / WORD);
        self.blas(gate_up, kernel.input, input, pairs);
        let args = gate::Named {
            rows,
            pairs,
            output,
        };
        self.launch(Spec::Gate(kernel), kernel.grid(self.rows), args);
    }

    /// Adds a product to the residual, and prepares block number `next`, whose norm has `gain`.
    pub fn add(&mut self, addition: Addition, input: Operand, next: usize, gain: Operand) {
        let (matrix, parts) = (addition.matrix, self.parts_after(addition));
        if parts > 0 {
            let next_squares = self.squares_for(next, parts);
            let (residual, next_input) = (self.residual(), self.normed());
            let targets = residual::Named {
                gain,
                residual,
                next_input,
                next_squares,
            };
            let rows = self.row_list(0);
            self.fused(
                matrix,
                Epilogue::Residual(addition.scale),
                rows,
                input,
                targets,
            );
            self.squares = Some((next_squares, parts));
            return;
        }
        // Each split would cross to the other ranks.
        let (sums, splits) = self.sums(matrix, input, self.needs.ranks == 1);
        self.sum_over_ranks(sums);
        self.add_norm(sums, splits, Some(addition), gain);
    }

    /// How many sums of squares [`add`](Self::add) leaves for a row, or 0 if it normalises.
    pub fn parts_after(&self, addition: Addition) -> usize {
        match self.is_fused() && self.needs.ranks == 1 && addition.post_gain == Null {
            true => self
                .fused_kernel(addition.matrix, Epilogue::Residual(1.0))
                .blocks(),
            false => 0,
        }
    }

    /// The sums of squares of the input of a block. Neighbours have different ones.
    pub fn squares_for(&mut self, block: usize, parts: usize) -> Operand {
        self.words(["even squares", "odd squares"][block % 2], parts)
    }

    /// Prepares the first block, once the embedding has written the residual and so many `parts`.
    pub fn start(&mut self, parts: usize, gain: Operand) {
        let residual = self.residual();
        self.sum_over_ranks(residual);
        if parts > 0 {
            self.squares = Some((self.squares_for(0, parts), parts));
        } else {
            let sums = self.words("sums", 0);
            self.add_norm(sums, Number(0), None, gain);
        }
    }

    /// Multiplies by the head, of which each rank has up to `vocab_share` rows.
    pub fn logits(&mut self, head: Linear, vocab_share: usize, logits: Operand) {
        let (input, ranks) = (self.normed(), self.needs.ranks);
        if ranks == 1 {
            return self.plain(head, 1, input, logits);
        }
        let shares = self.shared_words("logit shares", ranks * head.shape[0]);
        let bytes = self.rows * head.shape[0] * WORD;
        let share = |rank: usize| rank * bytes..(rank + 1) * bytes;
        let own = self.view(shares, share(self.needs.rank));
        self.plain(head, 1, input, own);
        let all = self.view(shares, 0..ranks * bytes);
        self.launches.push(Launch::AllGather(all));
        let (vocab, to_pitch) = (self.sizes.vocab, self.sizes.vocab_pitch);
        for (rank, first) in (0..vocab).step_by(vocab_share).enumerate() {
            let copy = Launch::Copy {
                to: self.view(logits, first * WORD..self.rows * to_pitch * WORD),
                from: self.view(shares, share(rank)),
                rect: Rect {
                    rows: self.rows,
                    columns: vocab_share.min(vocab - first),
                    to_pitch,
                    from_pitch: head.shape[0],
                },
            };
            self.launches.push(copy);
        }
    }

    fn is_fused(&self) -> bool {
        matches!(self.pass, Pass::Decode { .. }) && self.target.fuses(self.sizes, self.rows)
    }

    fn uses_blas(&self) -> bool {
        self.has_blas && self.rows >= FEWEST_BLAS_ROWS
    }

    /// Completes rows of the residual's width, of which each rank has made a part.
    fn sum_over_ranks(&mut self, rows: Operand) {
        if self.needs.ranks > 1 {
            let rows = self.view(rows, 0..self.rows * self.sizes.hidden_pitch * WORD);
            self.launches.push(Launch::AllReduce(rows));
        }
    }

    fn add_norm(&mut self, sums: Operand, splits: Operand, of: Option<Addition>, gain: Operand) {
        let (bias, post_gain, scale) = of.map_or((Null, Null, 1.0), |it| {
            (it.matrix.bias, it.post_gain, it.scale)
        });
        let kernel = AddNorm {
            input: self.input_type(),
            post_norm: post_gain != Null,
            scale,
        };
        let (rows, residual, normed) = (self.row_list(0), self.residual(), self.normed());
        let args = add_norm::Named {
            rows,
            sums,
            splits,
            bias,
            post_gain,
            gain,
            residual,
            normed,
        };
        self.launch(Spec::AddNorm(kernel), [self.rows, 1, 1], args);
    }

    /// A product without its bias, for the next kernel to finish. Returns its sums, and the number
    /// of splits that they are in.
    fn sums(&mut self, mut matrix: Linear, input: Operand, may_split: bool) -> (Operand, Operand) {
        let mut splits = 1;
        if may_split && !self.is_fused() && !self.uses_blas() {
            let kernel = self.tiled_kernel(matrix, None);
            splits = self.target.column_splits(&kernel, self.rows, matrix.shape);
        }
        let sums = self.words("sums", splits * matrix.shape[0]);
        matrix.bias = Null;
        self.plain(matrix, splits, input, sums);
        (sums, Number(splits as u32))
    }

    fn plain(&mut self, matrix: Linear, splits: usize, input: Operand, output: Operand) {
        if self.is_fused() {
            let (rows, targets) = (self.row_list(0), plain::Named { output });
            self.fused(matrix, Epilogue::Plain, rows, input, targets);
        } else if self.uses_blas() {
            self.blas(matrix, DType::F32, input, output);
        } else {
            self.tiled(matrix, None, splits, input, output);
        }
    }

    fn fused_kernel(&self, matrix: Linear, epilogue: Epilogue) -> FusedLinear {
        let Linear { packing, shape, .. } = matrix;
        (self.target).fused_linear(self.sizes, self.rows, epilogue, packing, shape)
    }

    fn fused(
        &mut self,
        matrix: Linear,
        epilogue: Epilogue,
        rows: Operand,
        input: Operand,
        targets: impl Arguments<Operand>,
    ) {
        let (squares, parts) = self.squares.take().unwrap_or((Null, 0));
        let mut kernel = self.fused_kernel(matrix, epilogue);
        (kernel.bias, kernel.parts) = (matrix.bias != Null, parts);
        let Linear { weights, bias, .. } = matrix;
        let args = epilogue::Named {
            weights,
            bias,
            rows,
            input,
            squares,
        };
        let grid = [kernel.blocks(), 1, 1];
        self.launch(Spec::FusedLinear(kernel), grid, (args, targets));
    }

    fn tiled_kernel(&self, matrix: Linear, gate: Option<Activation>) -> tiled_linear::TiledLinear {
        (self.target).tiled_linear(self.sizes, self.rows, matrix.packing, matrix.shape[0], gate)
    }

    fn tiled(
        &mut self,
        matrix: Linear,
        gate: Option<Activation>,
        splits: usize,
        input: Operand,
        output: Operand,
    ) {
        let kernel = self.tiled_kernel(matrix, gate);
        let [outputs, columns] = matrix.shape.map(|it| Number(it as u32));
        let (rows, weights) = (self.row_list(0), matrix.weights);
        let args = tiled_linear::Named {
            rows,
            weights,
            input,
            output,
            outputs,
            columns,
        };
        let grid = kernel.grid(self.rows, matrix.shape[0], splits);
        self.launch(Spec::TiledLinear(kernel), grid, args);
    }

    fn blas(&mut self, matrix: Linear, output_type: DType, input: Operand, output: Operand) {
        let [outputs, columns] = matrix.shape;
        let gemm = Gemm {
            rows: self.rows,
            outputs,
            columns,
            output_type,
        };
        (self.launches).push(Launch::Blas(gemm, [matrix.weights, input, output]));
    }
}
