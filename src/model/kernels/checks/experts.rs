//! The products with experts.

use super::linear::{self, PARTS, Tiled};
use super::matrices::{LAYOUTS, mixes};
use super::rig::{Card, Case};
use super::values::sizes;
use crate::model::kernels::choose::{Router, Weighing};
use crate::model::kernels::epilogue::Epilogue;
use crate::model::kernels::gate::Activation;
use crate::model::kernels::work::Routed;
use crate::model::kernels::{Sizes, Target};
use crate::model::quant::DType::{Bf16, F32};
use crate::model::quant::packing::Packing;

pub const ROUTER: Router = Router {
    experts: 6,
    chosen: 3,
    weighing: Weighing::SoftmaxOfChosen,
};
const CLAMPED: Activation = Activation::Clamped {
    slope: 1.7,
    limit: 0.5,
};
const SHAPE: [usize; 2] = [128, 768];

/// Gate and up or down, of every expert, in one type.
#[derive(Clone, Copy)]
struct Product {
    target: Target,
    sizes: Sizes,
    packing: Option<Packing>,
    is_down: bool,
}

impl Product {
    fn each(card: &Card) -> Vec<Self> {
        let packed = [LAYOUTS[0], LAYOUTS[9]].map(Packing::uniform).into_iter();
        let packed = packed
            .chain([mixes()[1], mixes()[3]])
            .map(|it| (None, Some(it)));
        let mut all = Vec::new();
        for (dtype, packing) in packed.chain([Bf16, F32].map(|it| (Some(it), None))) {
            for target in card.with_and_without_units() {
                all.extend([false, true].map(|is_down| Self {
                    target,
                    sizes: sizes(dtype),
                    packing,
                    is_down,
                }));
            }
        }
        all
    }

    fn routed(self, count: usize) -> Routed {
        Routed {
            router: ROUTER,
            is_down: self.is_down,
            is_sorted: count > 1,
            awaits_routing: !self.is_down,
        }
    }

    fn fused(self, count: usize) -> Case {
        let epilogue = match (self.is_down, count) {
            (false, _) => Epilogue::Gate(CLAMPED),
            (true, 1) => Epilogue::Residual(0.22),
            (true, _) => Epilogue::Plain,
        };
        let (sizes, routed) = (self.sizes, self.routed(count));
        let mut product =
            (self.target).fused_experts(sizes, count, epilogue, self.packing, SHAPE, routed);
        (product.bias, product.parts) = (true, if self.is_down { 0 } else { PARTS });
        linear::fused(sizes, product, [count, count])
    }

    fn tiled(self, count: usize) -> Case {
        let (gate, routed) = ((!self.is_down).then_some(CLAMPED), self.routed(count));
        let tiled = Tiled {
            kernel: (self.target).tiled_experts(self.sizes, count, self.packing, gate, routed),
            rows: [count, count - 1],
            shape: SHAPE,
            splits: 1,
            has_bias: count == 64,
        };
        tiled.case(self.sizes)
    }
}

pub fn one_row(card: &Card, cases: &mut Vec<Case>) {
    cases.extend(Product::each(card).into_iter().map(|it| it.fused(1)));
}

pub fn batches(card: &Card, cases: &mut Vec<Case>) {
    for product in Product::each(card) {
        cases.extend([8, 32].map(|count| product.fused(count)));
    }
}

pub fn prompts(card: &Card, cases: &mut Vec<Case>) {
    for product in Product::each(card) {
        cases.extend([64, 256].map(|count| product.tiled(count)));
    }
}
