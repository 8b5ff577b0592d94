//! A mixture of experts: a router chooses a few gated MLPs for each row, and weighs their results.
//!
//! A rank has a slice of every expert's width, so all ranks do the same work whichever are chosen.

use super::builder::{Builder, Emit};
use super::launch::Operand;
use super::mlp::Activation;
use super::needs::{Linear, Needs, Obstacle, Routing};
use super::weights::{GGUF_ROUTER, Joined, Name, Order, Stacking};
pub(crate) use crate::model::kernels::choose::{MOST_CHOSEN, MOST_EXPERTS, Router};

const GATE: Name = Name("mlp.experts.gate_proj", "ffn_gate_exps");
const UP: Name = Name("mlp.experts.up_proj", "ffn_up_exps");
pub(super) const GGUF_DOWN: &str = "ffn_down_exps";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Experts {
    pub router: Router,
    /// Of one expert.
    pub width: usize,
    pub activation: Activation,
    /// Whether the router and every matrix have one.
    pub has_biases: bool,
    pub names: Names,
    /// Whether safetensors have gate and up by turns, and unquantised matrices transposed.
    pub is_interleaved: bool,
}

/// The family's names in safetensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Names {
    pub router: &'static str,
    pub gate_up: &'static str,
    pub down: &'static str,
}

impl Names {
    pub const USUAL: Self = Self {
        router: "mlp.gate",
        gate_up: "mlp.experts.gate_up_proj",
        down: "mlp.experts.down_proj",
    };
}

pub(super) struct Declared {
    router: Linear,
    gate_up: Linear,
    activation: Activation,
    down: Linear,
}

impl Experts {
    /// Each expert's weight is multiplied by its entry of `scales`, unless that is null.
    pub(super) fn declare(&self, needs: &mut Needs, scales: Operand) -> Result<Declared, Obstacle> {
        let (width, count, sizes) = (self.width, self.router.experts, needs.sizes);
        let stacked = |joined, pair| Joined {
            stacking: Some(Stacking {
                experts: count,
                pair,
                is_interleaved: self.is_interleaved,
            }),
            ..joined
        };
        let down = (
            Name(self.names.down, GGUF_DOWN),
            sizes.hidden,
            0..sizes.hidden,
        );
        let down = stacked(needs.join([down], Order::Stacked), None);

        // Slices are whole quantised blocks of down, so they may differ by one.
        let (block, ranks) = (needs.slice_unit(&down, width), needs.ranks);
        if width / block < ranks {
            return Err(format!(
                "its experts' width of {width} has too few quantised blocks of {block}"
            ));
        }
        let edge = |rank: usize| width / block * rank / ranks * block;
        let held = edge(needs.rank)..edge(needs.rank + 1);
        let pitch = sizes.pitch((width / block).div_ceil(ranks) * block);

        let router = (Name(self.names.router, GGUF_ROUTER), count, 0..count);
        let router = needs.join([router], Order::Stacked);
        // Its errors would change which experts are chosen.
        let router = needs.quantizing_to(None, |needs| {
            needs.input_matrix(router, sizes.pitch(count), self.has_biases)
        });
        let gate_up = [GATE, UP].map(|it| (it, width, held.clone()));
        let pair = Name(self.names.gate_up, "ffn_gate_up_exps");
        let gate_up = stacked(needs.join(gate_up, Order::Alternating), Some(pair));
        let mut gate_up = needs.input_matrix(gate_up, 2 * pitch, self.has_biases);
        // The ranks' sums are added, so only one of them adds the bias.
        let bias = self.has_biases.then_some(f32::from(needs.rank == 0));
        let mut down = needs.matrix(down, [sizes.hidden_pitch, pitch], held, width, bias);
        for (matrix, is_down) in [(&mut gate_up, false), (&mut down, true)] {
            matrix.routing = Some(Routing {
                router: self.router,
                scales,
                is_down,
            });
        }
        Ok(Declared {
            router,
            gate_up,
            activation: self.activation,
            down,
        })
    }
}

impl Declared {
    pub(super) fn emit_router(&self, builder: &mut Builder, input: Operand) {
        builder.route(self.router, input, self.gate_up);
    }

    pub(super) fn emit_gate(&self, builder: &mut Builder, input: Operand) {
        let gated = self.input(builder);
        builder.gate(self.gate_up, self.activation, input, gated);
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let input = builder.normed();
        self.emit_router(builder, input);
        self.emit_gate(builder, input);
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        let pitch = self.down.choices() * self.down.shape[1];
        builder.padded("gated choices", pitch, builder.input_type())
    }

    fn output(&self) -> Linear {
        self.down
    }
}
