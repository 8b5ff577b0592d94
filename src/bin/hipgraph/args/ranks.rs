//! The flags that split a model over GPUs.

use super::{Command, DAY_SECONDS, DeviceChoice, Weights, count};

/// A rank needs a head, and no model may have more than this.
pub const MOST_RANKS: usize = 1 << 10;

#[derive(clap::Args, Clone)]
pub struct TensorParallel {
    /// Split the model over this many GPUs, with a process for each; under torchrun, join its ranks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1, MOST_RANKS))]
    pub tensor_parallel: usize,
    /// How long a rank may take to arrive or to answer, before all end
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = count(1, DAY_SECONDS))]
    pub rank_timeout: usize,
}

/// What each rank loads, and where. Rank 0 decides the decoder's options and the requests.
pub struct Split<'a> {
    pub flags: &'a TensorParallel,
    pub device: &'a DeviceChoice,
    pub weights: &'a Weights,
    pub shape: Option<&'a str>,
}

impl Command {
    /// `None` for a command that has no ranks.
    pub fn split(&self) -> Option<Split<'_>> {
        let (flags, device, weights, shape) = match self {
            Self::Generate(it) => (&it.ranks, &it.device, &it.weights, None),
            Self::Serve(it) => (&it.ranks, &it.model.device, &it.model.weights, None),
            Self::Bench(it) => (
                &it.ranks,
                &it.device,
                &it.model.weights,
                it.model.shape.as_deref(),
            ),
            Self::Chat(_) | Self::Doctor(_) | Self::Compile(_) => return None,
        };
        Some(Split {
            flags,
            device,
            weights,
            shape,
        })
    }
}
