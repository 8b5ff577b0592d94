//! Which kernels make a delta-net.

use super::Target;
use crate::model::kernels::Sizes;
use crate::model::kernels::delta::{Delta, DeltaHeads, Stage};
use crate::model::kernels::source::Pipeline;
use crate::model::kernels::structs::Unit;
use crate::model::quant::DType;

impl Target {
    /// In the order of their launches. A step that `has_runs` has several rows of a sequence.
    pub fn delta(
        &self,
        sizes: Sizes,
        heads: DeltaHeads,
        rows: usize,
        has_runs: bool,
    ) -> Vec<Delta> {
        let stages = match self.unit_for(sizes, rows).filter(|_| has_runs) {
            None => vec![Stage::Recurrent { has_runs }],
            Some(unit) => {
                let pipeline = Pipeline {
                    unit,
                    wgmma: false,
                    stages: if unit == Unit::Mma { 3 } else { 1 },
                };
                vec![Stage::Solve(pipeline), Stage::Scan(pipeline), Stage::Finish]
            }
        };
        let kernel = |stage| Delta {
            heads,
            input: self.input(sizes, rows),
            stage,
            // A head that writes weakly would otherwise write nothing.
            operands: if self.flushes_f16 {
                DType::Bf16
            } else {
                DType::F16
            },
        };
        stages.into_iter().map(kernel).collect()
    }
}
