//! Turns a batch into a bucket and a replay.

use super::Mode;
use super::batcher::Batch;
use super::blas::{self, Blas};
use super::forward::Forward;
use super::plan::{DecodePlan, Pass, Plans};
use super::state::State;
use super::weights::Weights;
use super::workspace::Workspace;
use crate::model::kernels::{Choice, Kernels, Planned};
use crate::{Engine, Error, Result, Ticket};

/// The key of a graph. A prefill step replays two: all its rows up to the last attention, and then
/// the rest for the sampled rows alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Bucket {
    Decode {
        rows: usize,
        attention: Planned,
        cutoff: bool,
    },
    Prefill {
        rows: usize,
    },
    AfterPrefill {
        rows: usize,
        cutoff: bool,
    },
}

pub(super) struct Runner {
    pub engine: Engine<Bucket>,
    pub mode: Mode,
    pub plans: Plans,
    pub kernels: Kernels,
    pub blas: Option<Blas>,
    pub weights: Weights,
    pub state: State,
    /// One for each decode plan.
    pub decode_workspaces: Vec<Workspace>,
    pub prefill_workspace: Workspace,
}

impl Runner {
    /// Queues one step, and a read of what its sampled rows choose.
    pub fn run(&mut self, batch: &Batch) -> Result<Ticket<Choice>> {
        self.state.admit(self.engine.stream(), batch)?;
        if batch.rows.len() == batch.sampled_rows.len() {
            self.state.describe_decode(batch)?;
            self.decode(batch)?;
        } else {
            self.state.describe_prefill(batch)?;
            self.prefill(batch)?;
        }
        self.engine.stream().read(&self.state.choices)
    }

    pub fn warm_up_blas(&self) -> Result<()> {
        for plan in &self.plans.prefill {
            (self.forward(&plan.pass, &self.prefill_workspace)).warm_up_blas(false)?;
        }
        for (plan, work) in self.plans.decode.iter().zip(&self.decode_workspaces) {
            self.forward(&plan.pass, work).warm_up_blas(true)?;
        }
        self.engine.stream().synchronize()
    }

    fn decode(&self, batch: &Batch) -> Result<()> {
        let (plan, forward) = self.decode_plan(batch.rows.len());
        let rung = (plan.attention).partition_point(|(context, _)| *context < batch.context);
        let (rows, attention, cutoff) = (plan.pass.rows, plan.attention[rung].1, batch.cutoff);
        self.launch(
            Bucket::Decode {
                rows,
                attention,
                cutoff,
            },
            || {
                forward.read(&self.state.decode_requests, attention)?;
                forward.choose(plan, cutoff)
            },
        )
    }

    fn prefill(&self, batch: &Batch) -> Result<()> {
        let plans = &self.plans.prefill;
        let plan = &plans[plans.partition_point(|it| it.pass.rows < batch.rows.len())];
        let (rows, work) = (plan.pass.rows, &self.prefill_workspace);
        self.launch(Bucket::Prefill { rows }, || {
            (self.forward(&plan.pass, work)).read(&self.state.prefill_requests, plan.attention)
        })?;
        if batch.sampled_rows.is_empty() {
            return Ok(());
        }
        let (plan, forward) = self.decode_plan(batch.sampled_rows.len());
        let (rows, cutoff) = (plan.pass.rows, batch.cutoff);
        self.launch(Bucket::AfterPrefill { rows, cutoff }, || {
            forward.gather(plan, work)?;
            forward.choose(plan, cutoff)
        })
    }

    fn decode_plan(&self, rows: usize) -> (&DecodePlan, Forward<'_>) {
        let rung = self.plans.decode.partition_point(|it| it.pass.rows < rows);
        let plan = &self.plans.decode[rung];
        (
            plan,
            self.forward(&plan.pass, &self.decode_workspaces[rung]),
        )
    }

    fn forward<'a>(&'a self, pass: &'a Pass, work: &'a Workspace) -> Forward<'a> {
        Forward {
            stream: self.engine.stream(),
            kernels: &self.kernels,
            blas: self
                .blas
                .as_ref()
                .filter(|_| pass.rows >= blas::FEWEST_ROWS),
            weights: &self.weights,
            state: &self.state,
            work,
            pass,
        }
    }

    fn launch(&self, bucket: Bucket, step: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.mode == Mode::Eager {
            return step();
        }
        match self.engine.replay(bucket) {
            Err(Error::NotCaptured) => {
                self.engine.capture(bucket, step)?;
                self.engine.replay(bucket)
            }
            outcome => outcome,
        }
    }
}
