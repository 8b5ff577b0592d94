//! Gemma 4's MLP and experts, side by side: `norm(mlp(x)) + norm(experts(x))`.
//!
//! The MLP reads the block's own norm of the residual. The router and the experts each have another.

use super::builder::{Builder, Emit};
use super::experts::{self, Experts, GGUF_DOWN};
use super::launch::Operand;
use super::mlp::{self, Mlp};
use super::needs::{Linear, Needs, Obstacle};
use super::weights::{GGUF_ROUTER, Joined, Name, Order};

const ROUTER_NORM: Name = Name("router", GGUF_ROUTER);
const EXPERT_SCALES: Name = Name("router.per_expert", GGUF_DOWN);
const EXPERTS_NORM: Name = Name("pre_feedforward_layernorm_2", "pre_ffw_norm_2");
const POST_NORMS: [Name; 2] = [
    Name("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    Name("post_feedforward_layernorm_2", "post_ffw_norm_2"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Parallel {
    pub mlp: Mlp,
    pub experts: Experts,
}

pub(super) struct Declared {
    mlp: mlp::Declared,
    experts: experts::Declared,
    post_gains: Operand,
}

impl Parallel {
    /// The gains that follow the block's own, each with what it is multiplied by.
    pub(super) fn more_norms(needs: &Needs) -> [(Joined, f32); 2] {
        let router = needs.gain(ROUTER_NORM).with_suffix("scale");
        let router_scale = (needs.sizes.hidden as f32).sqrt().recip();
        [(router, router_scale), (needs.gain(EXPERTS_NORM), 1.0)]
    }

    pub(super) fn declare(&self, needs: &mut Needs) -> Result<Declared, Obstacle> {
        let count = self.experts.router.experts;
        let scales = needs.join([(EXPERT_SCALES, count, 0..count)], Order::Stacked);
        let scales = needs.vector(scales.with_suffix("scale"), count, 0.0, 1.0);
        Ok(Declared {
            mlp: self.mlp.declare(needs)?,
            experts: self.experts.declare(needs, scales)?,
            post_gains: needs.norms(POST_NORMS.map(|it| (needs.gain(it), 1.0))),
        })
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let [router_input, input] = [1, 2].map(|it| builder.normed_by(it));
        self.experts.emit_router(builder, router_input);
        self.mlp.emit(builder);
        let gated = self.mlp.input(builder);
        builder.set_aside(self.mlp.output(), gated, self.post_gains);
        self.experts.emit_gate(builder, input);
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        self.experts.input(builder)
    }

    fn output(&self) -> Linear {
        self.experts.output()
    }
}
