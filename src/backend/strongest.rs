//! Chooses a GPU for a caller who names none.
//!
//! Device 0 is no guide: on a desktop it is often the GPU inside the processor.

use std::cmp::Reverse;

use super::gpu::{self, Card};
use super::{Backend, Rtc};
use crate::{Error, Result};

impl Backend {
    /// The number of this back end's strongest device. A discrete GPU comes before an integrated
    /// one, and then more multiprocessors before fewer. A device that the installed compiler cannot
    /// serve is passed over.
    ///
    /// # Errors
    /// As for [`Device::open`](crate::Device::open).
    pub fn strongest_device(self) -> Result<usize> {
        match self {
            Self::Cpu => Ok(0),
            _ => Ok(strongest_card(self)?.info.ordinal),
        }
    }
}

/// The back end and number of the GPU that [`Device::best`](crate::Device::best) opens.
///
/// Two vendors' multiprocessors do not compare, so HIP's card comes first unless only CUDA's is
/// discrete.
pub(crate) fn strongest_gpu() -> Result<Option<(Backend, usize)>> {
    let mut integrated = None;
    for backend in [Backend::Hip, Backend::Cuda] {
        match strongest_card(backend) {
            Ok(card) if !card.integrated => return Ok(Some((backend, card.info.ordinal))),
            Ok(card) => integrated = integrated.or(Some((backend, card.info.ordinal))),
            Err(error @ (Error::Unavailable { .. } | Error::UnknownArch { .. })) => {
                tracing::info!(%backend, %error, "passed over");
            }
            Err(error) => return Err(error),
        }
    }
    Ok(integrated)
}

/// If no card has a compiler, the error is that of the strongest.
fn strongest_card(backend: Backend) -> Result<Card> {
    let compiler = |card: &Card| Rtc::find(backend, Some(&card.info.arch));
    let rank = |card: &Card| {
        let size = Reverse(card.info.multiprocessors);
        (compiler(card).is_err(), card.integrated, size)
    };
    let card = (gpu::cards(backend)?.into_iter())
        .min_by_key(rank)
        .expect("a back end with no card is an error");
    compiler(&card)?;
    Ok(card)
}
