//! Sparse Granite 3: experts in place of every MLP.

use super::{granite, llama};
use crate::model::config::{Config, Family};
use crate::model::error::Result;
use crate::model::layers::experts::Names;
use crate::model::layers::{Architecture, Operation};

const NAMES: Names = Names {
    router: "block_sparse_moe.router.layer",
    gate_up: "block_sparse_moe.input_linear",
    down: "block_sparse_moe.output_linear",
};

pub(super) const FAMILY: Family = Family {
    model_type: "granitemoe",
    gguf_name: "granitemoe",
    gguf_keys: granite::GGUF_KEYS,
    defaults: || {
        let mut defaults = (granite::FAMILY.defaults)();
        (
            defaults["num_local_experts"],
            defaults["num_experts_per_tok"],
        ) = (8.into(), 2.into());
        defaults
    },
    // transformers 5 can also save the names that it has in memory.
    tensor_name: |stored| {
        let stored = (stored.replace("router.weight", "router.layer.weight"))
            .replace("experts.gate_up_proj", "input_linear.weight")
            .replace("experts.down_proj", "output_linear.weight");
        llama::tensor_name(&stored)
    },
    describe,
    ..granite::FAMILY
};

fn describe(config: &Config) -> Result<Architecture> {
    let mut model = (granite::FAMILY.describe)(config)?;
    let activation = config.mlp("hidden_act")?.activation;
    let mut experts =
        config.experts("num_experts_per_tok", config.intermediate_size, activation)?;
    experts.names = NAMES;
    for layer in &mut model.layers {
        layer[1].operation = Operation::Experts(experts);
    }
    Ok(model)
}
