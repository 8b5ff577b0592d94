//! Which kernels make a delta-net.

use super::{Family, Target};
use crate::model::kernels::Sizes;
use crate::model::kernels::delta::{Delta, DeltaHeads, Stage};
use crate::model::kernels::source::Pipeline;
use crate::model::kernels::structs::{MOST_DRAFTS, Unit};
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
        let unit = self.for_family(Family::Delta).unit_for(sizes, rows);
        let stages = match unit.filter(|_| has_runs) {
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
        let kernel = |stage| self.delta_stage(heads, self.input(sizes, rows), stage);
        stages.into_iter().map(kernel).collect()
    }

    /// The kernel that verifies a round's rows, and the one that commits those that were accepted.
    pub fn delta_round(&self, sizes: Sizes, heads: DeltaHeads, rows: usize) -> [Delta; 2] {
        // Short runs take less shared memory, which leaves room for the kernels that they overlap.
        let most_rows = rows.next_power_of_two().clamp(4, MOST_DRAFTS + 1);
        [
            self.delta_stage(heads, self.input(sizes, rows), Stage::Verify(most_rows)),
            self.delta_stage(heads, DType::F32, Stage::Commit(most_rows)),
        ]
    }

    fn delta_stage(&self, heads: DeltaHeads, input: DType, stage: Stage) -> Delta {
        Delta {
            heads,
            input,
            stage,
            // A head that writes weakly would otherwise write nothing.
            operands: if self.flushes_f16 {
                DType::Bf16
            } else {
                DType::F16
            },
        }
    }
}
