//! The two ways to make each of a plan's large products, so that they can be timed.

use super::launch::{Gemm, Launch, Operand};
use super::plan::Plan;
use crate::model::kernels::{Planned, Spec};

/// One shape of product. Each side has the launches of one layer after another.
pub(crate) struct Contest {
    pub gemm: Gemm,
    /// The decoder's own, which takes one launch.
    pub kernel: Planned,
    /// The list of rows that both sides read. Our kernels skip those that are not live.
    pub rows: Operand,
    pub own: Vec<Vec<Launch>>,
    pub blas: Vec<Vec<Launch>>,
}

impl Plan {
    /// One for each shape that BLAS may take, as the first part that has it makes it.
    pub fn contests(&self) -> Vec<Contest> {
        let mut contests: Vec<Contest> = Vec::new();
        for (part, with_blas) in &self.blas_parts {
            let known = contests.len();
            for (at, launch) in with_blas.iter().enumerate() {
                let &Launch::Blas(gemm, [weights, ..]) = launch else {
                    continue;
                };
                let place = contests.iter().position(|it| it.gemm == gemm);
                if place.is_some_and(|it| it < known) {
                    continue;
                }
                let (kernel, operands, is_gated) = self.own_product(&self.parts[part], weights);
                contests.extend(place.is_none().then(|| Contest {
                    gemm,
                    kernel,
                    rows: operands[0],
                    own: Vec::new(),
                    blas: Vec::new(),
                }));
                let place = place.unwrap_or(contests.len() - 1);
                let Contest { own, blas, .. } = &mut contests[place];
                own.push(vec![Launch::Kernel(kernel, operands.to_vec())]);
                // After BLAS, a second kernel combines gate and up.
                blas.push(with_blas[at..=at + usize::from(is_gated)].to_vec());
            }
        }
        contests
    }

    /// The launch that multiplies by `weights`, and whether it also combines gate and up.
    fn own_product<'a>(
        &self,
        launches: &'a [Launch],
        weights: Operand,
    ) -> (Planned, &'a [Operand], bool) {
        let found = launches.iter().find_map(|launch| match launch {
            Launch::Kernel(kernel, operands) if operands.contains(&weights) => {
                let Spec::TiledLinear(product) = self.resources.catalog.spec(*kernel) else {
                    return None;
                };
                Some((*kernel, &operands[..], product.gate.is_some()))
            }
            _ => None,
        });
        found.expect("BLAS only ever replaces a tiled product")
    }
}
