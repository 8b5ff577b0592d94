//! Records a framework's step, which can only be done by running it inside the driver's capture.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::compare::{Trace, this_stack};
use super::older_memory::{Freed, KEEP_STATE_IN_PLACE, Watches, possible_addresses};
use super::ranges::Ranges;
use super::step_memory::StepMemory;
use super::{CaptureHooks, Outputs, Step, Wrapping, nodes};
use crate::backend::{Node, Raw, status};
use crate::graph::{DriverGraph, OpenCapture, before_capturing, stuck_or};
use crate::memory::{Block, Moment, Retiring};
use crate::queue::Queue;
use crate::record::{Local, LocalKind, Op, Recording};
use crate::stream::OpenStep;
use crate::sync::{Held, Rank, UserValue};
use crate::{Difference, Error, Result};

pub(super) type Hooks = Option<Retiring<UserValue<Box<dyn CaptureHooks>>>>;

/// A step that has been captured. It can be compared, but has not yet got the memory to run.
pub(super) struct Captured {
    pub recording: Recording,
    pub trace: Trace,
    pub outputs: UserValue<Outputs>,
    /// Older memory that the step uses and has freed, so that it can run only once.
    pub frees: Option<Difference>,
    pub watches: Watches,
    pub memory: StepMemory,
    /// The pool's allocations that outlive the step.
    pub lasting: Vec<Arc<Block>>,
    pub markers: Vec<Raw>,
    pub source: Retiring<Arc<DriverGraph>>,
    pub hooks: Hooks,
}

/// For each thing that a captured step made and did not free, tells whether the user still has it.
#[derive(Default)]
pub(super) struct Leftovers(Vec<Box<dyn Fn() -> bool>>);

impl Leftovers {
    pub fn are_held(&self) -> bool {
        self.0.iter().any(|is_held| is_held())
    }

    fn add<T: 'static>(&mut self, thing: &Arc<T>, is_held: fn(&T) -> bool) {
        let thing = Arc::downgrade(thing);
        (self.0).push(Box::new(move || {
            thing.upgrade().is_some_and(|it| is_held(&it))
        }));
    }
}

impl Wrapping {
    /// Calls `step` while the driver captures the engine's own stream, and reads the graph. Fills in
    /// `leftovers` even if it fails.
    pub(super) fn capture(
        &mut self,
        open: &OpenStep,
        step: Step<'_>,
        leftovers: &mut Leftovers,
    ) -> Result<Captured> {
        let queue = self.queue.clone();
        // Inside the capture, the pool cannot learn that memory has gone idle.
        queue.context().collect();
        queue.timeline.expect_captures();
        let hooks = self.hooks.as_mut().map(|begin| begin()).transpose()?;
        let mut hooks = hooks.map(|hooks| queue.retiring(UserValue::new(hooks)));
        let body = || catch_unwind(AssertUnwindSafe(|| call_in_capture(&queue, open, step)));
        let (called, memory) = StepMemory::new(self).serve(body);
        let operations = hooks.as_mut().and_then(|hooks| hooks.end());
        let called = called.unwrap_or_else(|panic| resume_unwind(panic));
        (memory.lasting()).for_each(|(_, loan)| leftovers.add(&loan, |_| true));
        let (recorded, source) = called?;
        // The step reports that in words of its own.
        if let Some(bytes) = memory.shortage {
            return Err(queue.context().out_of_memory(bytes));
        }
        let (mut recording, markers, outputs) = recorded?;
        let nodes = (queue.driver()).graph_read(source.raw, &markers.iter().copied().collect())?;

        let mut allocations = Vec::from_iter(memory.addresses());
        for local in &recording.locals {
            match &local.kind {
                LocalKind::Output(handle) => leftovers.add(handle, |_| true),
                LocalKind::Addressed(block) => {
                    leftovers.add(block, |block| !block.is_orphan());
                    allocations.push(block.address..block.address + local.bytes);
                }
                LocalKind::Temporary | LocalKind::Upload(_) => {}
            }
        }
        allocations.extend(nodes.iter().filter_map(|node| match node {
            Node::Allocate { address, bytes } => Some(*address..address + bytes),
            _ => None,
        }));
        let made_in_step = Ranges::from_iter(allocations.iter().cloned().chain(memory.extent()));
        let layout = nodes::read(&mut recording, nodes, &queue, &made_in_step)?;
        let set_aside = match &mut hooks {
            Some(hooks) => hooks.made_in_step(&possible_addresses(&recording))?,
            None => Vec::new(),
        };
        let made_in_step = Ranges::from_iter(made_in_step.iter().chain(&set_aside).cloned());
        // A check lets the address at an allocation's end move with it. An older tensor may start
        // there, so these end a byte early.
        allocations.extend(set_aside.iter().map(|it| it.start..it.end - 1));
        let (watches, frees) =
            Watches::new(&mut recording, operations.as_deref(), &queue, &made_in_step)?;

        let mut lasting = Vec::new();
        self.lasted.clear();
        for (number, loan) in memory.lasting() {
            add_output(&mut recording, &loan.block, allocations[number].len());
            lasting.push(loan.block.clone());
            self.lasted.insert(number);
        }
        let trace = Trace {
            layout,
            allocations,
            stack: this_stack(),
            operations,
        };
        Ok(Captured {
            frees: frees.map(|freed| describe(&freed, &trace, |op| recording.ops.get(op))),
            recording,
            trace,
            outputs,
            watches,
            memory,
            lasting,
            markers,
            source: queue.retiring(Arc::new(source)),
            hooks,
        })
    }
}

/// A step's own operations, their markers, and what it returned.
type Recorded = (Recording, Vec<Raw>, UserValue<Outputs>);

/// The outer error is the capture's, and the inner one the step's.
fn call_in_capture(
    queue: &Queue,
    open: &OpenStep,
    step: Step<'_>,
) -> Result<(Result<Recorded>, DriverGraph)> {
    let (driver, mut outputs) = (queue.driver(), None);
    let mut step =
        || driver.with_current(&mut || step().map(|it| outputs = Some(UserValue::new(it))));
    before_capturing(queue)?;
    let (recorded, graph) = {
        let _no_events = queue.timeline.hold_events();
        let _order = Held::in_order(Rank::CaptureGate);
        let _no_polls = driver.capture_gate().map(|gate| gate.write());
        let capture = OpenCapture::begin(driver, queue.timeline.raw)?;
        (open.record_framework(&mut step), capture.end())
    };
    let graph = graph.map_err(|error| stuck_or(queue, explain(error)))?;
    let recorded = recorded.map(|(recording, markers)| {
        let outputs = outputs.expect("a step that was recorded has returned");
        (recording, markers, outputs)
    });
    Ok((recorded, graph))
}

/// Has `block` treated like an output of the engine's own: zeroed at first, and waited for by other
/// streams.
fn add_output(recording: &mut Recording, block: &Arc<Block>, bytes: usize) {
    recording.locals.push(Local {
        kind: LocalKind::Addressed(block.clone()),
        bytes,
        label: None,
        made_before: usize::MAX,
        made_at: Moment::now(),
        uses: None,
    });
}

/// `op` finds one of the step's operations.
pub(super) fn describe<'a>(
    freed: &Freed,
    trace: &Trace,
    op: impl Fn(usize) -> Option<&'a Op>,
) -> Difference {
    freed.describe(match &trace.operations {
        Some(operations) => &operations[freed.site.op].name,
        None => op(freed.site.op).map_or("none", Op::name),
    })
}

impl Captured {
    /// Refuses a step that could not be replayed.
    pub fn repeatable(self) -> Result<Self> {
        let Some(at) = &self.frees else {
            return Ok(self);
        };
        Err(Error::Uncapturable {
            cause: format!("it frees memory that is older than the step: {at}"),
            cure: KEEP_STATE_IN_PLACE,
        })
    }
}

/// Says what a step can have done to make the driver end its capture with `error`.
fn explain(error: Error) -> Error {
    let (cause, cure) = if error.is_status(status::CAPTURE_INVALIDATED) {
        (
            "it read from the device, waited for it, or made another call that no capture allows",
            "read and wait after the replay, turn the framework's event tracking off, and run the \
             step once eagerly first so that its libraries are set up",
        )
    } else if error.is_status(status::CAPTURE_UNJOINED) {
        (
            "it branched to another stream and did not join it again",
            "make the step's stream wait for that one before the step ends",
        )
    } else {
        return error;
    };
    let cause = cause.into();
    Error::Uncapturable { cause, cure }
}
