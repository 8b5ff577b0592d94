//! Hashes of a model, by which ranks find out whether they have the same one. They catch mistakes
//! and damage, and not an attacker: the ranks' network is trusted.

use rayon::prelude::*;
use twox_hash::XxHash3_64;

use crate::model::{Checkpoint, Source};
use crate::{Communicator, Result};

/// Tensors are hashed in pieces of this size, whatever the number of threads.
const PIECE_BYTES: usize = 4 << 20;

/// Covers all that decides a result, apart from the tensors' bytes and the options that rank 0 sends.
pub(super) fn of_settings(source: Source<'_>) -> u64 {
    let formats = (source.checkpoint()).map(|it| Vec::from_iter(it.tensors().map(|it| it.0)));
    let settings = (source.config(), source.storage(), formats);
    XxHash3_64::oneshot(format!("{settings:?}").as_bytes())
}

/// Covers every byte of every tensor. It gives up as soon as the ranks have failed.
pub(super) fn of_weights(checkpoint: &Checkpoint, communicator: &Communicator) -> Result<u64> {
    let pieces = Vec::from_iter(checkpoint.tensors().flat_map(|it| it.1.chunks(PIECE_BYTES)));
    let hash = |piece: &&[u8]| {
        communicator.check()?;
        let hash = XxHash3_64::oneshot(piece);
        // Or the whole model would stay resident in every rank.
        checkpoint.release(piece);
        Ok(hash)
    };
    let hashes: Vec<u64> = pieces.par_iter().map(hash).collect::<Result<_>>()?;
    Ok(XxHash3_64::oneshot(bytemuck::cast_slice(&hashes)))
}
