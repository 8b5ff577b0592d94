//! A gated MLP: `down(activation(gate(x)) × up(x))`.
//!
//! Gate and up take turns in one matrix. A rank has a slice of the width: rows of that matrix, and
//! columns of down.

use super::builder::{Builder, Emit};
use super::launch::Operand;
use super::needs::{Linear, Needs, Obstacle};
use super::weights::{Name, Order};
pub(crate) use crate::model::kernels::gate::Activation;

const GATE: Name = Name("mlp.gate_proj", "ffn_gate");
const UP: Name = Name("mlp.up_proj", "ffn_up");
const DOWN: Name = Name("mlp.down_proj", "ffn_down");

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mlp {
    pub width: usize,
    pub activation: Activation,
}

pub(super) struct Declared {
    gate_up: Linear,
    activation: Activation,
    down: Linear,
}

impl Mlp {
    pub(super) fn declare(&self, needs: &mut Needs) -> Result<Declared, Obstacle> {
        let width = self.width;
        if !width.is_multiple_of(needs.ranks) {
            return Err(format!(
                "its MLP's width of {width} (intermediate_size) does not divide"
            ));
        }
        let held = needs.part_of(width);
        let gate_up = needs.join(
            [GATE, UP].map(|it| (it, width, held.clone())),
            Order::Alternating,
        );
        Ok(Declared {
            gate_up: needs.input_matrix(gate_up, 2 * needs.sizes.pitch(held.len()), false),
            activation: self.activation,
            down: needs.output_matrix(DOWN, width, false)?,
        })
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let (input, gated) = (builder.normed(), self.input(builder));
        builder.gate(self.gate_up, self.activation, input, gated);
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        builder.padded("gated", self.down.shape[1], builder.input_type())
    }

    fn output(&self) -> Linear {
        self.down
    }
}
