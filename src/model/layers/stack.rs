//! Blocks that follow each other, and the norm after the last.

use super::architecture::{Block, Operation};
use super::builder::{Addition, Builder, Emit};
use super::launch::Operand;
use super::needs::{Needs, Obstacle};
use super::parallel::Parallel;
use super::weights::Order;

pub(super) struct Stack {
    pub blocks: Vec<(Box<dyn Emit>, Addition)>,
    /// Of each block's norm, and then of the last norm.
    pub gains: Vec<Operand>,
    /// The last block that has state. After its operation, a row matters only if it is sampled.
    last_stateful: usize,
}

impl Stack {
    /// The `layers` are numbered from `first`. `last_norm` declares that norm's gain.
    pub fn declare(
        needs: &mut Needs,
        first: usize,
        layers: &[Vec<Block>],
        last_norm: impl FnOnce(&mut Needs) -> Operand,
    ) -> Result<Self, Obstacle> {
        let (mut blocks, mut gains, mut last_stateful) = (Vec::new(), Vec::new(), 0);
        let outside = needs.layer;
        for (index, layer) in (first..).zip(layers) {
            needs.layer = Some(index);
            for block in layer {
                let state = (needs.caches.len(), needs.slot_bytes);
                let mut norms = vec![(needs.gain(block.norm), 1.0)];
                if matches!(block.operation, Operation::Parallel(_)) {
                    norms.extend(Parallel::more_norms(needs));
                }
                gains.push(needs.norms(norms));
                let operation: Box<dyn Emit> = match &block.operation {
                    Operation::Attention(it) => Box::new(it.declare(needs)?),
                    Operation::DeltaNet(it) => Box::new(it.declare(needs)?),
                    Operation::Mlp(it) => Box::new(it.declare(needs)?),
                    Operation::Experts(it) => Box::new(it.declare(needs, Operand::Null)?),
                    Operation::Parallel(it) => Box::new(it.declare(needs)?),
                };
                let addition = Addition {
                    matrix: operation.output(),
                    post_gain: (block.post_norm).map_or(Operand::Null, |it| needs.norm(it, 1.0)),
                    scale: block.scale,
                    residual_scale: block.residual_scale.map_or(Operand::Null, |name| {
                        let joined = needs.join([(name, 1, 0..1)], Order::Stacked);
                        needs.vector(joined, 1, 0.0, 1.0)
                    }),
                };
                blocks.push((operation, addition));
                if (needs.caches.len(), needs.slot_bytes) != state {
                    last_stateful = blocks.len() - 1;
                }
            }
        }
        needs.layer = outside;
        gains.push(last_norm(needs));
        Ok(Self {
            blocks,
            gains,
            last_stateful,
        })
    }

    pub fn last_gain(&self) -> Operand {
        self.gains[self.blocks.len()]
    }

    /// The last operation that has state.
    pub fn hinge(&self) -> &dyn Emit {
        &*self.blocks[self.last_stateful].0
    }

    /// Takes the rows up to the [`hinge`](Self::hinge).
    pub fn emit_before_hinge(&self, builder: &mut Builder) {
        for index in 0..self.last_stateful {
            self.blocks[index].0.emit(builder);
            self.emit_addition(builder, index);
        }
    }

    /// Takes them from the hinge's operation to the last norm.
    pub fn emit_after_hinge(&self, builder: &mut Builder) {
        self.emit_addition(builder, self.last_stateful);
        for index in self.last_stateful + 1..self.blocks.len() {
            self.blocks[index].0.emit(builder);
            self.emit_addition(builder, index);
        }
    }

    fn emit_addition(&self, builder: &mut Builder, index: usize) {
        let (block, addition) = &self.blocks[index];
        let input = block.input(builder);
        builder.add(*addition, input, index + 1, self.gains[index + 1]);
    }
}
