//! A mixture of experts: a router chooses a few gated MLPs for each row, and weighs their results.
//!
//! A rank has a slice of every expert's width, so all ranks do the same work whichever are chosen.

use super::builder::{Builder, Emit};
use super::launch::Operand;
use super::mlp::Activation;
use super::needs::{Linear, Needs, Obstacle, Routing};
use super::weights::{GGUF_ROUTER, Joined, Name, Order, Stacking};
pub(crate) use crate::model::kernels::choose::{MOST_CHOSEN, MOST_EXPERTS, Router, Weighing};

const GATE: Name = Name("mlp.experts.gate_proj", "ffn_gate_exps");
const UP: Name = Name("mlp.experts.up_proj", "ffn_up_exps");
pub(super) const GGUF_DOWN: &str = "ffn_down_exps";
const SHARED_ROUTER: Name = Name("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
/// Its gate, up and down.
const SHARED: [Name; 3] = [
    Name("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    Name("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    Name("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Experts {
    pub router: Router,
    /// Of one expert.
    pub width: usize,
    /// Of one more expert that every row takes, weighed by the sigmoid of a logit of its own.
    pub shared_width: Option<usize>,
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
    activation: Activation,
    routed: Matrices,
    /// Its logit follows those of the others.
    shared: Option<(Matrices, usize)>,
}

#[derive(Clone, Copy)]
struct Matrices {
    gate_up: Linear,
    down: Linear,
}

impl Experts {
    /// Each expert's weight is multiplied by its entry of `scales`, unless that is null.
    pub(super) fn declare(&self, needs: &mut Needs, scales: Operand) -> Result<Declared, Obstacle> {
        let count = self.router.experts;
        let mut routers = vec![(Name(self.names.router, GGUF_ROUTER), count, 0..count)];
        routers.extend(self.shared_width.map(|_| (SHARED_ROUTER, 1, 0..1)));
        let router = needs.join(routers, Order::Stacked);
        let pitch = needs.sizes.pitch(router.rows());
        // Its errors would change which experts are chosen.
        let router =
            needs.quantizing_to(None, |it| it.input_matrix(router, pitch, self.has_biases));
        let names = [GATE, UP, Name(self.names.down, GGUF_DOWN)];
        let routed = self.matrices(needs, names, self.width, self.router, scales)?;
        let shared = |width| self.matrices(needs, SHARED, width, Router::SHARED, Operand::Null);
        Ok(Declared {
            router,
            activation: self.activation,
            routed,
            shared: self.shared_width.map(shared).transpose()?.zip(Some(count)),
        })
    }

    fn matrices(
        &self,
        needs: &mut Needs,
        [gate, up, down]: [Name; 3],
        width: usize,
        router: Router,
        scales: Operand,
    ) -> Result<Matrices, Obstacle> {
        let sizes = needs.sizes;
        let stacked = |joined, pair| Joined {
            stacking: (!router.is_shared()).then_some(Stacking {
                experts: router.experts,
                pair,
                is_interleaved: self.is_interleaved,
            }),
            ..joined
        };
        let down = [(down, sizes.hidden, 0..sizes.hidden)];
        let down = stacked(needs.join(down, Order::Stacked), None);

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

        let gate_up = [gate, up].map(|it| (it, width, held.clone()));
        let pair = Name(self.names.gate_up, "ffn_gate_up_exps");
        let gate_up = stacked(needs.join(gate_up, Order::Alternating), Some(pair));
        let mut gate_up = needs.input_matrix(gate_up, 2 * pitch, self.has_biases);
        // The ranks' sums are added, so only one of them adds the bias.
        let bias = self.has_biases.then_some(f32::from(needs.rank == 0));
        let mut down = needs.matrix(down, [sizes.hidden_pitch, pitch], held, width, bias);
        for (matrix, is_down) in [(&mut gate_up, false), (&mut down, true)] {
            matrix.routing = Some(Routing {
                router,
                scales,
                is_down,
            });
        }
        Ok(Matrices { gate_up, down })
    }
}

impl Matrices {
    /// What down reads.
    fn gated(&self, builder: &mut Builder) -> Operand {
        let pitch = self.down.choices() * self.down.shape[1];
        let is_shared = self.down.routing.is_some_and(|it| it.router.is_shared());
        let label = if is_shared { "gated" } else { "gated choices" };
        builder.padded(label, pitch, builder.input_type())
    }
}

impl Declared {
    /// A shared expert is done here, while the weights of the chosen ones are on their way.
    pub(super) fn emit_router(&self, builder: &mut Builder, input: Operand) {
        let logits = builder.router_logits(self.router, input);
        if let Some((shared, first)) = self.shared {
            let (gated, squares) = (shared.gated(builder), builder.squares);
            builder.route(logits, first, shared.gate_up);
            builder.gate(shared.gate_up, self.activation, input, gated);
            builder.add_shared(shared.down, gated, self.routed.down);
            builder.squares = squares;
        }
        builder.route(logits, 0, self.routed.gate_up);
    }

    pub(super) fn emit_gate(&self, builder: &mut Builder, input: Operand) {
        let gated = self.input(builder);
        builder.gate(self.routed.gate_up, self.activation, input, gated);
    }
}

impl Emit for Declared {
    fn emit(&self, builder: &mut Builder) {
        let input = builder.normed();
        self.emit_router(builder, input);
        self.emit_gate(builder, input);
    }

    fn input(&self, builder: &mut Builder) -> Operand {
        self.routed.gated(builder)
    }

    fn output(&self) -> Linear {
        self.routed.down
    }
}
