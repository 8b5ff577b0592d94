//! A decoder whose model is split over ranks.
//!
//! The ranks [`meet`] and load their shares. From then on rank 0 schedules alone. Its [`leader`]
//! sends each step to the others as one of its [`orders`], and all run it once their [`Checker`]
//! has passed it. They end each step with the same logits, so each chooses the same tokens on its own
//! device.

mod fingerprint;
mod leader;
mod meet;
mod orders;

pub(super) use self::leader::Leader;
pub(super) use self::orders::Order;
use self::orders::{Channel, HEAD_BYTES};
use super::{Decoder, free_bytes};
use crate::model::execute::{Barred, Loader};
use crate::model::schedule::{Batch, Checker, below};
use crate::model::{DecoderOptions, Mode, Progress, Result, Source};
use crate::{Communicator, Error, Stats};

impl Decoder {
    /// As [`new`](Self::new), for rank 0 of a model that is split over GPUs. Every other rank calls
    /// [`follow`](Self::follow) with the same model. Each reads all the weights to
    /// compare them, and keeps only its own share.
    ///
    /// The result is used as any decoder is, and dropping it ends the others' calls. Until then it
    /// has the communicator to itself. Sizes in bytes, in `options` too, are those of one rank.
    /// It makes no drafts, whatever `options` and `source` ask.
    ///
    /// # Errors
    /// Those of `new`; [`CannotSplit`](crate::model::Error::CannotSplit); and [`Error::RanksFailed`]
    /// if a rank fails, is lost, or has another model, version or card. Later steps fail in that way
    /// too, within the communicator's timeout.
    pub fn lead<'a>(
        communicator: &Communicator,
        source: impl Into<Source<'a>>,
        options: &DecoderOptions,
        progress: impl Fn(Progress),
    ) -> Result<Self> {
        if communicator.rank() != 0 {
            let message = "only rank 0 leads; call `Decoder::follow` on the others";
            return Err(Error::InvalidArgument(message.into()).into());
        }
        if communicator.ranks() == 1 {
            return Self::new(communicator.device(), source, options, progress);
        }
        let (mut decoder, channel) = load(communicator, source.into(), Some(options), &progress)?;
        decoder.leader = Some(Leader::new(channel)?);
        Ok(decoder)
    }

    /// Loads this rank's share of a model, and runs the steps of rank 0's decoder until that is
    /// dropped. Returns this rank's captures and replays.
    ///
    /// # Errors
    /// As for [`lead`](Self::lead). An order that is malformed or past the decoder's limits does not
    /// run, and gives [`Error::RanksFailed`].
    pub fn follow<'a>(
        communicator: &Communicator,
        source: impl Into<Source<'a>>,
        progress: impl Fn(Progress),
    ) -> Result<Stats> {
        if communicator.rank() == 0 {
            let message = "rank 0 does not follow; call `Decoder::lead` on it";
            return Err(Error::InvalidArgument(message.into()).into());
        }
        let (mut decoder, channel) = load(communicator, source.into(), None, &progress)?;
        let limits = &decoder.executor.limits;
        let most_bytes = Order::most_bytes(limits, decoder.config.vocab_size);
        let mut checker = Checker::new(limits.clone(), decoder.config.vocab_size);
        let (graphs, executor) = (decoder.executor.graphs(), &mut decoder.executor);
        let mut last_batch = Batch::default();
        loop {
            match channel.receive(most_bytes)? {
                Order::Step { is_eager, batch } => {
                    channel.accept(checker.check(&batch))?;
                    executor.mode = if is_eager { Mode::Eager } else { Mode::Graph };
                    communicator.watch(|| executor.begin(&batch).map(drop))?;
                    last_batch = batch.into_owned();
                }
                Order::Masks(masks) => {
                    channel.accept(checker.check_masks(&masks))?;
                    communicator.watch(|| executor.finish(&last_batch, &masks).map(drop))?;
                }
                Order::Capture(index) => {
                    channel.accept(below("the graph", index, graphs.len()))?;
                    communicator.watch(|| executor.prepare(&graphs[index]))?;
                }
                Order::Rest => {
                    channel.acknowledge()?;
                    std::thread::sleep(leader::REST);
                }
                Order::Stop => {
                    // Ranks that have seen this may be gone by the time this one has.
                    let _ = channel.acknowledge();
                    return decoder.stats();
                }
            }
        }
    }
}

/// Only rank 0 has `options`.
fn load(
    communicator: &Communicator,
    source: Source<'_>,
    options: Option<&DecoderOptions>,
    progress: &dyn Fn(Progress),
) -> Result<(Decoder, Channel)> {
    let (device, rank, ranks) = (
        communicator.device(),
        communicator.rank(),
        communicator.ranks(),
    );
    let mut channel = communicator.watch(|| Channel::new(communicator))?;
    meet::compare(&channel, source)?;
    let (options, free_bytes) = communicator.watch(|| {
        let options = match options {
            Some(options) => channel.send(options).map(|()| options.clone())?,
            None => channel.receive(HEAD_BYTES)?,
        };
        // With the same room, all come to the same limits.
        let free = communicator.exchange(&channel.stream, free_bytes(device)?)?;
        Ok((options, free.into_iter().fold(usize::MAX, usize::min)))
    })?;
    let loader = Loader {
        device,
        source,
        rank,
        ranks,
        options: &options,
        progress: &|now| {
            progress(now);
            Ok(communicator.check()?)
        },
    };
    let mut executor = meet::while_loading(&channel, || loader.load(free_bytes))?;
    // Ranks with other kernels would plan other graphs.
    let bits = executor.barred.bits();
    let all = communicator.watch(|| communicator.exchange(&channel.stream, bits))?;
    if all.iter().any(|it| *it != bits) {
        let faulty = all.iter().take_while(|it| **it == 0).count();
        let elsewhere = || format!("a kernel disagrees with its twin on rank {faulty}");
        let barred = Barred::everything(executor.barred.fault().unwrap_or_else(elsewhere));
        drop(executor);
        executor = meet::while_loading(&channel, || loader.load_without(free_bytes, barred))?;
    }
    let mut decoder = Decoder::around(&loader, executor);
    channel.stream = decoder.executor.engine.stream().clone();
    communicator.watch(|| decoder.executor.connect(communicator))?;
    Ok((decoder, channel))
}
