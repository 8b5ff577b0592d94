//! Chooses a matrix product's kernel, and launches it.

use super::{Builder, ToBlas};
use crate::model::kernels::epilogue::{self, Epilogue, plain};
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::gate::Activation;
use crate::model::kernels::tiled_linear::{self, TiledLinear};
use crate::model::kernels::{Arguments, Spec};
use crate::model::layers::launch::Operand::{Null, Number};
use crate::model::layers::launch::{Gemm, Launch, Operand};
use crate::model::layers::needs::Linear;
use crate::model::quant::DType;

/// With fewer rows, reading the weights takes the time, and our own kernel starts on that sooner.
const FEWEST_BLAS_ROWS: usize = 128;

impl Builder<'_> {
    pub(super) fn is_fused_with(&self, matrix: Linear) -> bool {
        let (target, rows) = (self.target, self.rows);
        !self.pass.is_prefill() && target.fuses(self.sizes, rows)
            || (matrix.routing).is_some_and(|it| target.fuses_experts(self.sizes, it.router, rows))
    }

    /// The product as BLAS would make it, if it goes there.
    pub(super) fn for_blas(&self, matrix: Linear, output_type: DType) -> Option<Gemm> {
        let [outputs, columns] = matrix.shape;
        let gemm = Gemm {
            rows: self.rows,
            outputs,
            columns,
            output_type,
        };
        let is_wanted = match self.to_blas {
            ToBlas::None => false,
            ToBlas::All => true,
            ToBlas::Only(chosen) => chosen.contains(&gemm),
        };
        (is_wanted && self.rows >= FEWEST_BLAS_ROWS && matrix.routing.is_none()).then_some(gemm)
    }

    /// A product for the next kernel to finish, and to add its bias to unless it has experts. Returns
    /// its sums, in the buffer of this `label`, and the number of splits that they are in.
    pub(super) fn sums(
        &mut self,
        label: &'static str,
        mut matrix: Linear,
        input: Operand,
        may_split: bool,
    ) -> (Operand, u32) {
        let mut splits = 1;
        if matrix.routing.is_none() {
            matrix.bias = Null;
            let is_tiled =
                !self.is_fused_with(matrix) && self.for_blas(matrix, DType::F32).is_none();
            if may_split && is_tiled {
                let kernel = self.tiled_kernel(matrix, None);
                splits = self.target.column_splits(&kernel, self.rows, matrix.shape);
            }
        }
        let parts = splits * if self.rows > 1 { matrix.choices() } else { 1 };
        let sums = self.words(label, parts * matrix.shape[0]);
        self.plain(matrix, splits, input, sums);
        (sums, parts as u32)
    }

    pub(super) fn plain(&mut self, matrix: Linear, splits: usize, input: Operand, output: Operand) {
        if self.is_fused_with(matrix) {
            let (rows, targets) = (self.row_list(0), plain::Named { output });
            self.fused(matrix, Epilogue::Plain, rows, input, targets);
        } else if let Some(gemm) = self.for_blas(matrix, DType::F32) {
            (self.launches).push(Launch::Blas(gemm, [matrix.weights, input, output]));
        } else {
            self.tiled(matrix, None, splits, input, output);
        }
    }

    pub(super) fn fused_kernel(&self, matrix: Linear, epilogue: Epilogue) -> FusedLinear {
        let Linear { packing, shape, .. } = matrix;
        let (target, sizes, rows) = (self.target, self.sizes, self.rows);
        match self.routed(matrix) {
            Some(routed) => target.fused_experts(sizes, rows, epilogue, packing, shape, routed),
            None => target.fused_linear(sizes, rows, epilogue, packing, shape),
        }
    }

    pub(super) fn fused(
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
        // A product that lies between a router and its experts lets those load their weights early.
        kernel.releases_late = !self.routes.are_settled && !self.reads_routing_early(matrix);
        self.routes.are_settled = true;
        let Linear { weights, bias, .. } = matrix;
        let routes = self.routes_of(matrix);
        let args = epilogue::Named {
            weights,
            bias,
            rows,
            input,
            squares,
            tiles: routes.tiles,
            members: routes.members,
            logits: routes.logits,
            expert_scales: routes.scales,
            reads: routes.reads,
        };
        let grid = kernel.grid(self.rows);
        self.launch(Spec::FusedLinear(kernel), grid, (args, targets));
    }

    pub(super) fn tiled_kernel(&self, matrix: Linear, gate: Option<Activation>) -> TiledLinear {
        let (target, sizes, rows) = (self.target, self.sizes, self.rows);
        match self.routed(matrix) {
            Some(routed) => target.tiled_experts(sizes, rows, matrix.packing, gate, routed),
            None => target.tiled_linear(sizes, rows, matrix.packing, matrix.shape[0], gate),
        }
    }

    pub(super) fn tiled(
        &mut self,
        matrix: Linear,
        gate: Option<Activation>,
        splits: usize,
        input: Operand,
        output: Operand,
    ) {
        let kernel = self.tiled_kernel(matrix, gate);
        self.routes.are_settled |= matrix.routing.is_some();
        let [outputs, columns] = matrix.shape.map(|it| Number(it as u32));
        let (rows, weights, routes) = (self.row_list(0), matrix.weights, self.routes_of(matrix));
        let args = tiled_linear::Named {
            rows,
            weights,
            input,
            output,
            outputs,
            columns,
            bias: matrix.bias,
            tiles: routes.tiles,
            members: routes.members,
        };
        let grid = kernel.grid(self.rows, matrix.shape[0], splits);
        self.launch(Spec::TiledLinear(kernel), grid, args);
    }
}
