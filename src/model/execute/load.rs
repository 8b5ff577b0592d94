//! Puts a model on a device, with every kernel compiled and every buffer in place.

use std::cell::Cell;
use std::sync::mpsc;

use super::blas::Blas;
use super::executor::Executor;
use super::model::Model;
use super::source::Source;
use super::state::State;
use super::weights::Weights;
use crate::model::kernels::{Catalog, Kernels, Spec, Target};
use crate::model::layers::{Bounds, Launch, Plan, Scratch, Share, Workspace};
use crate::model::schedule::{DecoderOptions, Limits};
use crate::model::{Error, Progress, Result};
use crate::{Backend, Buffer, Compiler, Device, Program, Stream};

/// Contexts up to this length share a graph.
const SHORTEST_CONTEXT: usize = 256;

/// Every program that any decoder of `source` can need.
pub(crate) fn programs(
    source: Source<'_>,
    compiler: &Compiler,
    ranks: usize,
) -> Result<Vec<Program>> {
    let target = Target::new(compiler.arch(), compiler.wave_size(), 1);
    let bounds = Bounds::widest(source.config().context_limit().1);
    let share = source.share(0, ranks)?;
    let mut catalog = Plan::new(&share, target, bounds, true).resources.catalog;
    if source.is_made_on_device(&share) {
        catalog.plan(Spec::Randomise, [1; 3]);
    }
    Ok(catalog.programs())
}

pub(crate) struct Loader<'a> {
    pub device: &'a Device,
    pub source: Source<'a>,
    pub share: &'a Share,
    pub options: &'a DecoderOptions,
    /// An error from it ends the loading.
    pub progress: &'a dyn Fn(Progress) -> Result<()>,
}

impl Loader<'_> {
    /// The limits within which the model fits `free_bytes`.
    pub fn limits(&self, free_bytes: usize) -> Result<Limits> {
        let (info, weight_bytes) = (self.device.info(), self.share.bytes());
        let (needs, context) = (&self.share.needs, self.source.config().context_limit().1);
        let room_bytes = free_bytes.saturating_sub(weight_bytes);
        let limits = Limits::new(
            self.options,
            &needs.groups,
            needs.slot_bytes,
            context,
            room_bytes,
            info.backend,
        )?;

        let cache_bytes = limits.cache_bytes();
        if weight_bytes.saturating_add(cache_bytes) > free_bytes {
            return Err(Error::TooLarge {
                weight_bytes,
                cache_bytes,
                free_bytes,
                device: info.name.clone(),
            });
        }
        let spare_bytes = free_bytes - weight_bytes - cache_bytes;
        Ok(limits.with_room_for(spare_bytes / 2 / self.share.row_bytes()))
    }

    /// Adds the model to `executor`, which is on the same device.
    pub fn load(&self, executor: &mut Executor, limits: Limits) -> Result<()> {
        let (needs, info) = (&self.share.needs, self.device.info());
        // A twin spreads over the CPU's threads by itself, and gains nothing from splits.
        let is_gpu = info.backend != Backend::Cpu;
        let multiprocessors = if is_gpu { info.multiprocessors } else { 1 };
        let target = Target::new(&info.arch, info.wave_size, multiprocessors);
        let bounds = Bounds {
            batch: limits.batch,
            step_tokens: limits.step_tokens,
            shortest_context: SHORTEST_CONTEXT,
            context: limits.context,
        };
        let plan = Plan::new(self.share, target, bounds, self.options.blas && is_gpu);

        let stream = executor.engine.stream();
        let (weights, kernels) = self.weights_and_kernels(stream, &plan.resources.catalog)?;
        let [weight_bytes, expert_bytes] = self.share.step_bytes();
        let mut model = Model {
            number: executor.models.len(),
            weight_bytes,
            expert_bytes,
            blas: None,
            blas_fault: None,
            state: State::new(&executor.engine, needs, &limits, &plan)?,
            scratch: allocate(stream, &plan.resources.scratch)?,
            limits,
            plan,
            kernels,
            weights,
        };
        if !model.plan.blas_parts.is_empty() {
            let adopted = Blas::open(stream, needs.sizes, target).and_then(|blas| {
                model.blas = blas;
                model.warm_up(stream, None, |it| matches!(it, Launch::Blas(..)))
            });
            if let Err(error) = adopted {
                tracing::warn!(%error, "the installed BLAS is not used");
                (model.blas, model.blas_fault) = (None, Some(error.to_string()));
            }
        }
        executor.models.push(model);
        Ok(())
    }

    /// The kernels compile on other threads while the weights arrive.
    fn weights_and_kernels(
        &self,
        stream: &Stream,
        catalog: &Catalog,
    ) -> Result<(Weights, Kernels)> {
        let so_far = Cell::new(Progress {
            total_kernels: catalog.len(),
            ..Progress::of_bytes(0, 0)
        });
        let report = |now: Progress| {
            so_far.set(now);
            (self.progress)(now)
        };
        let (device, (sender, compiled)) = (self.device, mpsc::channel());
        std::thread::scope(|scope| {
            let compiling = scope.spawn(|| catalog.load(device, sender));
            let weights = Weights::load(stream, self.source, self.share, &|bytes| {
                let before = so_far.get();
                report(Progress {
                    done_kernels: before.done_kernels + compiled.try_iter().count(),
                    total_kernels: before.total_kernels,
                    ..bytes
                })
            })?;
            for () in &compiled {
                let mut now = so_far.get();
                now.done_kernels += 1;
                report(now)?;
            }
            let kernels = compiling.join();
            Ok((
                weights,
                kernels.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
            ))
        })
    }
}

fn allocate(stream: &Stream, scratch: &[Scratch]) -> crate::Result<Vec<Buffer<u8>>> {
    let mut buffers: Vec<Buffer<u8>> = Vec::new();
    for entry in scratch {
        buffers.push(match *entry {
            Scratch::View(of, ref bytes) => buffers[of].view(bytes.clone())?,
            Scratch::Buffer {
                workspace,
                label,
                bytes,
                ..
            } => match workspace {
                Workspace::Shared => stream.zeros_unpooled(bytes)?.labelled(label),
                _ => stream.zeros(bytes)?.labelled(label),
            },
        });
    }
    Ok(buffers)
}
