//! A matrix product and the work that follows it.
//!
//! With few rows the two are *fused*: the product does that work in its epilogue, and a norm takes
//! no kernel. With many, the product is a plain GEMM, by BLAS or our own kernel, and a small kernel
//! follows. So does one wherever an epilogue would not see enough: a whole head, a whole row to
//! normalise, the sums of several experts' tiles, or all ranks' sums.

use super::{Addition, Builder, WORD};
use crate::Rect;
use crate::model::kernels::add_norm::{self, AddNorm};
use crate::model::kernels::epilogue::{Epilogue, gating, plain, residual, rotation};
use crate::model::kernels::gate::{self, Activation, Gate};
use crate::model::kernels::rotate::{self, Rotation};
use crate::model::kernels::{Spec, fold};
use crate::model::layers::launch::Operand::{Null, Number};
use crate::model::layers::launch::{Launch, Operand};
use crate::model::layers::needs::Linear;

impl Builder<'_> {
    /// Makes the joined heads, normalises those that have `gains`, and applies rope. It stores the
    /// queries, and appends the keys and values to the cache. Returns their product, if that has gates.
    pub fn rotate(
        &mut self,
        qkv: Linear,
        rotation: Rotation,
        gains: Operand,
        queries: Operand,
        (cache, group): (Operand, usize),
    ) -> Operand {
        let is_gated = rotation.heads.is_gated;
        let (rows, input, rope) = (self.row_list(group), self.normed(), self.rope());
        if self.is_fused_with(qkv) && gains == Null {
            let targets = rotation::Named {
                rope,
                queries,
                cache,
            };
            self.fused(qkv, Epilogue::Rotate(rotation), rows, input, targets);
            return Null;
        }
        let (sums, splits) = self.sums("sums", qkv, input, !is_gated);
        let args = rotate::Named {
            rows,
            sums,
            splits: Number(splits),
            bias: qkv.bias,
            gains,
            rope,
            queries,
            cache,
        };
        self.launch(Spec::Rotate(rotation), rotation.grid(self.rows), args);
        if is_gated { sums } else { Null }
    }

    /// Makes the joined heads for attention to finish, if that saves the kernel that their norms need.
    pub fn joined_heads(&mut self, qkv: Linear, gains: Operand) -> Option<Operand> {
        (self.is_fused_with(qkv) && gains != Null).then(|| self.unsplit_sums(qkv))
    }

    /// The product of the normalised residual, without its bias.
    pub fn unsplit_sums(&mut self, matrix: Linear) -> Operand {
        let input = self.normed();
        self.sums("sums", matrix, input, false).0
    }

    /// Makes pairs of gate and up, and stores what each gives.
    pub fn gate(
        &mut self,
        gate_up: Linear,
        activation: Activation,
        input: Operand,
        output: Operand,
    ) {
        let rows = self.row_list(0);
        if self.is_fused_with(gate_up) {
            return self.fused(
                gate_up,
                Epilogue::Gate(activation),
                rows,
                input,
                gating::Named { output },
            );
        }
        let Some(gemm) = self.for_blas(gate_up, self.input_type()) else {
            return self.tiled(gate_up, Some(activation), 1, input, output);
        };
        let kernel = Gate {
            input: self.input_type(),
            activation,
            pitch: gate_up.shape[0] / 2,
        };
        let pairs = self.words("sums", gate_up.shape[0] * kernel.input.bytes() / WORD);
        (self.launches).push(Launch::Blas(gemm, [gate_up.weights, input, pairs]));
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
        let (sums, splits) = self.whole_sums("sums", matrix, input);
        self.add_norm(sums, splits, Some(addition), gain);
    }

    /// Makes a product that [`add`](Self::add) is to sum with the block's own, each normalised by
    /// one of the two `gains`. Such a block has a norm after it, and so has the one before.
    pub fn set_aside(&mut self, matrix: Linear, input: Operand, gains: Operand) {
        let (sums, splits) = self.whole_sums("sums beside", matrix, input);
        self.beside = Some([sums, splits, gains]);
    }

    /// Makes a shared expert's product, which joins that of the block's own matrix, `routed`. Such a
    /// block adds its product to the residual as it is.
    pub fn add_shared(&mut self, matrix: Linear, input: Operand, routed: Linear) {
        if self.rows == 1 && self.needs.ranks == 1 {
            let (rows, output) = (self.row_list(0), self.residual());
            return self.fused(matrix, Epilogue::Add, rows, input, plain::Named { output });
        }
        let earlier = if self.rows > 1 { routed.choices() } else { 1 };
        let sums = self.words("sums", (earlier + 1) * matrix.shape[0]);
        let bytes = self.rows * matrix.shape[0] * WORD;
        let split = self.view(sums, earlier * bytes..(earlier + 1) * bytes);
        self.plain(matrix, 1, input, split);
        self.has_shared_split = true;
    }

    /// How many sums of squares [`add`](Self::add) leaves for a row, or 0 if it normalises.
    pub fn parts_after(&self, addition: Addition) -> usize {
        let matrix = addition.matrix;
        let is_whole = self.needs.ranks == 1 && (matrix.routing.is_none() || self.rows == 1);
        let is_plain = [addition.post_gain, addition.residual_scale] == [Null; 2];
        match self.is_fused_with(matrix) && is_whole && is_plain {
            true => self.fused_kernel(matrix, Epilogue::Residual(1.0)).blocks(),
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

    /// As [`sums`](Self::sums), of a product that all ranks have a part of.
    fn whole_sums(
        &mut self,
        label: &'static str,
        matrix: Linear,
        input: Operand,
    ) -> (Operand, Operand) {
        // Each split would cross to the other ranks.
        let (sums, splits) = self.sums(label, matrix, input, self.needs.ranks == 1);
        let splits = Number(splits + u32::from(std::mem::take(&mut self.has_shared_split)));
        if self.needs.ranks == 1 {
            return (sums, splits);
        }
        if splits != Number(1) {
            self.launch(Spec::Fold, [self.rows, 1, 1], fold::Named { sums, splits });
        }
        self.sum_over_ranks(sums);
        (sums, Number(1))
    }

    /// Completes rows of the residual's width, of which each rank has made a part.
    fn sum_over_ranks(&mut self, rows: Operand) {
        if self.needs.ranks > 1 {
            let rows = self.view(rows, 0..self.rows * self.sizes.hidden_pitch * WORD);
            self.launches.push(Launch::AllReduce(rows));
        }
    }

    fn add_norm(&mut self, sums: Operand, splits: Operand, of: Option<Addition>, gain: Operand) {
        let (post_gain, scale, residual_scale) = of.map_or((Null, 1.0, Null), |it| {
            (it.post_gain, it.scale, it.residual_scale)
        });
        let dense = of.map(|it| it.matrix).filter(|it| it.routing.is_none());
        let bias = dense.map_or(Null, |it| it.bias);
        let [beside_sums, beside_splits, beside_gains] =
            self.beside.take().unwrap_or([Null, Number(0), Null]);
        let kernel = AddNorm {
            input: self.input_type(),
            post_norm: post_gain != Null,
            scale,
            has_beside: beside_sums != Null,
            norms: self.needs.parts_of(gain),
        };
        let (rows, residual, normed) = (self.row_list(0), self.residual(), self.normed());
        let args = add_norm::Named {
            rows,
            sums,
            splits,
            bias,
            post_gain,
            beside_sums,
            beside_splits,
            beside_gains,
            residual_scale,
            gain,
            residual,
            normed,
        };
        self.launch(Spec::AddNorm(kernel), [self.rows, 1, 1], args);
    }
}
