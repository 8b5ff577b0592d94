//! Puts a decoder's models on a device, with every kernel compiled and every buffer in place.

use std::cell::Cell;
use std::sync::mpsc;

use super::blas::Blas;
use super::drafting::Lineup;
use super::executor::Executor;
use super::model::Model;
use super::source::Source;
use super::state::State;
use super::units::{Barred, Unchecked};
use super::weights::Weights;
use crate::model::kernels::{Kernels, Spec, Target};
use crate::model::layers::{Bounds, Launch, Plan, Scratch, Workspace};
use crate::model::schedule::{DecoderOptions, Limits};
use crate::model::{Error, Progress, Result};
use crate::{Backend, Buffer, Compiler, Device, Engine, EngineOptions, Program, Stream};

/// Contexts up to this length share a graph.
const SHORTEST_CONTEXT: usize = 256;

/// Every program that any decoder of `source` can need.
pub(crate) fn programs(
    source: Source<'_>,
    compiler: &Compiler,
    ranks: usize,
) -> Result<Vec<Program>> {
    let target = Target::new(compiler.arch(), compiler.wave_size(), 1);
    let mut bounds = Bounds::widest(source.config().context_limit().1);
    let lineup = match ranks {
        1 => Lineup::new(source, &DecoderOptions::default())?,
        _ => {
            bounds.round_rows = 0;
            Lineup::split(source, 0, ranks)?
        }
    };
    let mut programs = Vec::new();
    for (plan, (source, share)) in plans(&lineup, target, bounds, true)
        .into_iter()
        .zip(&lineup.models)
    {
        let mut catalog = plan.resources.catalog;
        if source.is_made_on_device(share) {
            catalog.plan(Spec::Randomise, [1; 3]);
        }
        programs.extend(catalog.programs());
    }
    Ok(programs)
}

pub(super) fn plans(
    lineup: &Lineup,
    target: Target,
    mut bounds: Bounds,
    may_use_blas: bool,
) -> Vec<Plan> {
    let mut plans = Vec::new();
    for (_, share) in &lineup.models {
        let plan = Plan::new(share, target, bounds, may_use_blas);
        bounds.tile_tokens = plan.resources.tile_tokens;
        plans.push(plan);
    }
    plans
}

pub(crate) struct Loader<'a> {
    pub device: &'a Device,
    pub source: Source<'a>,
    pub rank: usize,
    pub ranks: usize,
    pub options: &'a DecoderOptions,
    /// An error from it ends the loading.
    pub progress: &'a dyn Fn(Progress) -> Result<()>,
}

impl Loader<'_> {
    /// Loads the models within `free_bytes`.
    pub fn load(&self, free_bytes: usize) -> Result<Executor> {
        self.load_without(free_bytes, Barred::default())
    }

    /// The same, with some families kept off the matrix units from the start.
    pub fn load_without(&self, free_bytes: usize, mut barred: Barred) -> Result<Executor> {
        // A try that fails has barred one more family, of three.
        loop {
            if let Some(executor) = self.try_to_load(free_bytes, &mut barred)? {
                return Ok(executor);
            }
        }
    }

    /// `None` if it finds a kernel to be wrong.
    #[expect(
        clippy::field_reassign_with_default,
        reason = "the decoder uses the engine as another crate must"
    )]
    fn try_to_load(&self, free_bytes: usize, barred: &mut Barred) -> Result<Option<Executor>> {
        let (options, target) = (self.options, barred.apply_to(self.target()));
        let mut lineup = match self.ranks {
            1 => Lineup::new(self.source, options)?,
            ranks => Lineup::split(self.source, self.rank, ranks)?,
        };
        let (limits, plans) = loop {
            match self.fit(&lineup, target, free_bytes) {
                // Drafts that nobody asked for must not keep a model off the device, or out of its budget.
                Err(_) if lineup.drop_drafter()? => {}
                outcome => break outcome?,
            }
        };

        let mut engine_options = EngineOptions::default();
        engine_options.max_entries = options.max_graphs;
        let engine = Engine::with_options(&self.device.stream()?, &engine_options)?;
        let stream = engine.stream();
        let Some(loaded) = self.load_and_check(stream, &lineup, &plans, barred)? else {
            return Ok(None);
        };
        let needs = Vec::from_iter(lineup.models.iter().map(|it| &it.1.needs));
        let state = State::new(&engine, &needs, &limits, &plans)?;
        let mut models = Vec::new();
        for (((_, share), plan), (weights, kernels)) in lineup.models.iter().zip(plans).zip(loaded)
        {
            let [weight_bytes, expert_bytes] = share.step_bytes();
            let mut model = Model {
                number: models.len(),
                drafts: share.drafts(),
                weight_bytes,
                expert_bytes,
                blas: None,
                blas_fault: None,
                scratch: allocate(stream, &plan.resources.scratch)?,
                plan,
                kernels,
                weights,
            };
            if !model.plan.blas_parts.is_empty() {
                let adopted = Blas::open(stream, share.needs.sizes, target).and_then(|blas| {
                    model.blas = blas;
                    // For some cards and types, rocBLAS has only kernels that leave the matrix
                    // units idle.
                    if self.device.info().backend == Backend::Hip {
                        model.keep_faster_products(stream, &state, share)?;
                    }
                    model.warm_up(stream, None, &state, |it| matches!(it, Launch::Blas(..)))
                });
                if let Err(error) = adopted {
                    tracing::warn!(%error, "the installed BLAS is not used");
                    (model.blas, model.blas_fault) = (None, Some(error.to_string()));
                }
            }
            models.push(model);
        }
        if let Some(fault) = &lineup.fault {
            tracing::warn!(fault, "speculation is cut back");
        }
        if let Some(fault) = barred.fault() {
            tracing::warn!(fault, "plain kernels replace some that use matrix units");
        }
        let executor = Executor::new(engine, limits, state, models, lineup.fault, barred.clone());
        Ok(Some(executor))
    }

    /// `None` if a kernel disagrees with its twin, now or at an earlier start.
    fn load_and_check(
        &self,
        stream: &Stream,
        lineup: &Lineup,
        plans: &[Plan],
        barred: &mut Barred,
    ) -> Result<Option<Vec<(Weights, Kernels)>>> {
        let Some(unchecked) = Unchecked::of(self.device, plans, barred) else {
            return Ok(None);
        };
        let loaded = self.weights_and_kernels(stream, lineup, plans)?;
        let (weights, kernels): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
        match unchecked.run(self.device, &kernels, barred) {
            // The cases have the room of the KV cache. If that is too little, they get the weights'.
            Err(crate::Error::OutOfMemory { .. }) => {
                drop(weights);
                let are_right = unchecked.run(self.device, &kernels, barred)?;
                (are_right.then(|| self.weights_and_kernels(stream, lineup, plans))).transpose()
            }
            are_right => Ok(are_right?.then(|| weights.into_iter().zip(kernels).collect())),
        }
    }

    fn is_gpu(&self) -> bool {
        self.device.info().backend != Backend::Cpu
    }

    fn target(&self) -> Target {
        let info = self.device.info();
        // A twin spreads over the CPU's threads by itself, and gains nothing from splits.
        let multiprocessors = if self.is_gpu() {
            info.multiprocessors
        } else {
            1
        };
        Target::new(&info.arch, info.wave_size, multiprocessors)
    }

    /// The limits within which the models fit `free_bytes`, and their plans for those.
    fn fit(
        &self,
        lineup: &Lineup,
        target: Target,
        free_bytes: usize,
    ) -> Result<(Limits, Vec<Plan>)> {
        let (info, options) = (self.device.info(), self.options);
        let shares = || lineup.models.iter().map(|it| &it.1);
        let needs = &lineup.models[0].1.needs;
        let weight_bytes: usize = shares().map(|it| it.bytes()).sum();
        let limits = Limits::new(
            options,
            // A draft model's are the sums.
            &lineup.models[lineup.models.len() - 1].1.needs.groups,
            needs.slot_bytes,
            self.source.config().context_limit().1,
            free_bytes.saturating_sub(weight_bytes),
            info.backend,
        )?;
        let cache_bytes = limits.cache_bytes();
        let spare_after = |scratch_bytes| {
            let parts = [weight_bytes, cache_bytes, scratch_bytes];
            let spare = parts.into_iter().try_fold(free_bytes, usize::checked_sub);
            spare.ok_or_else(|| Error::TooLarge {
                weight_bytes,
                cache_bytes,
                scratch_bytes,
                free_bytes,
                device: info.name.clone(),
            })
        };

        let row_bytes: usize = shares().map(|it| it.row_bytes()).sum();
        let mut limits = limits.with_room_for(spare_after(0)? / 2 / row_bytes);
        limits.drafting = lineup.drafting(target, self.is_gpu());
        let bounds = Bounds {
            batch: limits.batch,
            step_tokens: limits.step_tokens,
            shortest_context: SHORTEST_CONTEXT,
            context: limits.context,
            round_rows: limits.drafting.most_rows(limits.batch),
            forced_mean: options.synthetic_acceptance,
            tile_tokens: 1,
        };
        let plans = plans(lineup, target, bounds, options.blas && self.is_gpu());
        let scratch = plans.iter().flat_map(|it| &it.resources.scratch);
        let scratch_bytes: usize = scratch.map(Scratch::own_bytes).sum();
        spare_after(scratch_bytes + State::sequence_bytes(needs, &limits))?;
        Ok((limits, plans))
    }

    /// The kernels compile on other threads while the weights arrive.
    fn weights_and_kernels(
        &self,
        stream: &Stream,
        lineup: &Lineup,
        plans: &[Plan],
    ) -> Result<Vec<(Weights, Kernels)>> {
        let catalogs = || plans.iter().map(|it| &it.resources.catalog);
        let total_bytes = lineup.models.iter().map(|it| it.1.bytes() as u64).sum();
        let so_far = Cell::new(Progress {
            total_kernels: catalogs().map(|it| it.len()).sum(),
            ..Progress::of_bytes(0, total_bytes)
        });
        let report = |done_bytes, kernels| {
            let mut now = so_far.get();
            (now.done_bytes, now.done_kernels) = (done_bytes, now.done_kernels + kernels);
            so_far.set(now);
            (self.progress)(now)
        };
        let (device, (sender, compiled)) = (self.device, mpsc::channel());
        std::thread::scope(|scope| {
            let compiling = scope.spawn(move || {
                let each = catalogs().map(|it| it.load(device, sender.clone()));
                each.collect::<crate::Result<Vec<_>>>()
            });
            let mut weights = Vec::new();
            for (source, share) in &lineup.models {
                let before = so_far.get().done_bytes;
                weights.push(Weights::load(stream, *source, share, &|its| {
                    report(before + its.done_bytes, compiled.try_iter().count())
                })?);
            }
            (compiled.iter()).try_for_each(|()| report(total_bytes, 1))?;
            let kernels = (compiling.join()).unwrap_or_else(|it| std::panic::resume_unwind(it))?;
            Ok(weights.into_iter().zip(kernels).collect())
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
