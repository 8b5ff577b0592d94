//! The products with experts: how many rows a tile has, and which kernel takes it.

use super::Target;
use super::packed::LONG;
use crate::model::kernels::Sizes;
use crate::model::kernels::choose::Router;
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::fused_linear::FusedLinear;
use crate::model::kernels::gate::Activation;
use crate::model::kernels::structs::Unit;
use crate::model::kernels::tiled_linear::TiledLinear;
use crate::model::kernels::work::Routed;
use crate::model::quant::packing::Packing;

impl Target {
    /// Whether each expert gets so few of a step's `rows` that the fused products serve them best.
    pub fn fuses_experts(&self, sizes: Sizes, router: Router, rows: usize) -> bool {
        // The tiled product streams plain weights faster, but is slow to unpack quantised ones.
        sizes.is_packed && self.unit.is_some() && rows * router.chosen <= 16 * router.experts
    }

    /// The most rows in a tile of the fused products.
    fn fused_tile_rows(&self, router: Router, rows: usize) -> usize {
        let are_few = rows * router.chosen <= 4 * router.experts;
        match rows {
            1 => 1,
            _ if rows == 8 || (are_few && self.unit == Some(Unit::Mma)) => 8,
            _ => 16,
        }
    }

    /// As [`fused_linear`](Self::fused_linear), where `shape` is one expert's.
    pub fn fused_experts(
        &self,
        sizes: Sizes,
        rows: usize,
        epilogue: Epilogue,
        packing: Option<Packing>,
        [outputs, columns]: [usize; 2],
        routed: Routed,
    ) -> FusedLinear {
        // It is tiled as one matrix of all that it reads.
        let shape = match (routed.is_sorted, routed.is_down) {
            (true, _) => [LONG, columns],
            (false, true) => [outputs, columns * routed.joined()],
            (false, false) => [outputs * routed.router.chosen, columns],
        };
        let tile_rows = self.fused_tile_rows(routed.router, rows);
        FusedLinear {
            outputs,
            routed: Some(routed),
            ..self.any_fused_linear(sizes, tile_rows, epilogue, packing, shape)
        }
    }

    /// As [`tiled_linear`](Self::tiled_linear). The rows of a tile follow from the step's alone.
    pub fn tiled_experts(
        &self,
        sizes: Sizes,
        rows: usize,
        packing: Option<Packing>,
        gate: Option<Activation>,
        routed: Routed,
    ) -> TiledLinear {
        let are_many = rows * routed.router.chosen > 48 * routed.router.experts;
        // RDNA 3 has no registers left for where a taller tile's rows are.
        let tile_rows = if are_many && self.unit != Some(Unit::Wmma3) {
            128
        } else {
            64
        };
        let mut kernel = self.tiled_linear(sizes, tile_rows, packing, LONG, gate);
        kernel.routed = Some(routed);
        // The experts fill the device, so a short tile can be as wide as a tall one.
        if let Some(pipeline) = kernel
            .pipeline
            .as_mut()
            .filter(|it| it.wgmma && tile_rows == 64)
        {
            (kernel.tile_outputs, pipeline.stages) = (128, 4);
        }
        kernel
    }
}
