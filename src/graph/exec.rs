//! The driver's executable graphs, and patching them.
//!
//! Where patches leak, an exec is replaced by a fresh one at a budget. That one starts with the
//! values of the capture, so every node that was ever patched is patched again.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Bound, Graph};
use crate::Result;
use crate::backend::{Driver, Raw, RawLaunch};
use crate::memory::Retiring;
use crate::queue::Queue;
use crate::record::{Action, ForeignClosures, Op, Placed, with_raw};
use crate::sync::{Held, Rank};

/// With less than this free, plus a share for each node, a patch on HIP could crash or be dropped.
const HEADROOM_BYTES: usize = 16 << 20;
/// Reports put one patch at up to 5.7 KiB (ROCm/rocm-systems issue 10713).
const HEADROOM_BYTES_PER_PATCH: usize = 8 << 10;

/// What the driver has built of one step.
#[derive(Default)]
pub(super) struct Execs {
    /// A step with no breaks is one piece.
    pub pieces: SmallVec<[Piece; 1]>,
    /// The launches whose nodes are out of date.
    pub stale: BTreeSet<usize>,
    /// The foreign closures that were captured, if the step has had them replaced.
    pub captured_closures: Vec<Retiring<ForeignClosures>>,
}

impl Execs {
    /// Whether patches have taken memory that only dropping the execs gives back.
    pub fn has_leaked(&self) -> bool {
        (self.pieces.iter()).any(|piece| matches!(piece, Piece::Exec(exec) if exec.patches > 0))
    }
}

pub(super) enum Piece {
    Exec(Exec),
    /// The index of an operation that runs eagerly.
    Break(usize),
}

/// The graph that a capture made. It must outlive every patch of its execs.
pub(crate) struct DriverGraph {
    pub driver: Arc<dyn Driver>,
    pub raw: Raw,
}

impl Drop for DriverGraph {
    fn drop(&mut self) {
        let _ = self.driver.graph_destroy(self.raw);
    }
}

/// One instantiation of a [`DriverGraph`].
struct Instance {
    raw: Raw,
    graph: Arc<DriverGraph>,
}

impl Instance {
    fn new(queue: &Queue, graph: Arc<DriverGraph>, nodes: usize) -> Result<Retiring<Self>> {
        let (driver, timeline) = (queue.driver(), &queue.timeline);
        let raw = {
            let _order = Held::in_order(Rank::CaptureGate);
            let _one_at_a_time = driver.capture_gate().map(|gate| gate.write());
            driver.graph_instantiate(graph.raw, nodes, timeline.raw)?
        };
        timeline.note_work();
        Ok(queue.retiring(Self { raw, graph }))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.graph.driver.exec_destroy(self.raw);
    }
}

/// An unbroken run of operations, instantiated.
pub(super) struct Exec {
    instance: Retiring<Instance>,
    ops: Range<usize>,
    /// The node of each launch. A foreign call's nodes are never patched.
    nodes: Vec<Option<Raw>>,
    /// These two are kept only where patches leak.
    ever_patched: BTreeSet<usize>,
    patches: usize,
}

impl Exec {
    pub fn new(
        queue: &Queue,
        graph: Arc<DriverGraph>,
        ops: Range<usize>,
        nodes: Vec<Option<Raw>>,
    ) -> Result<Self> {
        Ok(Self {
            instance: Instance::new(queue, graph, nodes.len())?,
            ops,
            nodes,
            ever_patched: BTreeSet::new(),
            patches: 0,
        })
    }

    pub fn raw(&self) -> Raw {
        self.instance.raw
    }

    /// Counts the patches that are `due`. Past the budget it starts afresh, and says so.
    fn renew_if_spent(
        &mut self,
        queue: &Queue,
        due: &mut Vec<usize>,
        budget: usize,
    ) -> Result<bool> {
        self.ever_patched.extend(&*due);
        self.patches += due.len();
        if self.patches <= budget.saturating_add(self.ever_patched.len()) {
            return Ok(false);
        }
        self.instance = Instance::new(queue, self.instance.graph.clone(), self.nodes.len())?;
        queue.context().collect();
        *due = self.ever_patched.iter().copied().collect();
        self.patches = due.len();
        Ok(true)
    }

    pub fn patch(&self, step: &Placed, op: usize) -> Result<()> {
        let (Op { action, args }, node) = (&step.ops()[op], self.nodes[op - self.ops.start]);
        let (Action::Launch(kernel, dims), Some(node)) = (action, node) else {
            unreachable!("only launches go stale")
        };
        with_raw(kernel, *dims, args, step.addresses(), |launch| {
            let launch = RawLaunch {
                overlap: false,
                ..*launch
            };
            step.queue.driver().exec_patch(self.raw(), node, &launch)
        })
    }
}

/// What bringing the execs up to date took.
pub(crate) enum Patching {
    Done {
        patches: usize,
        renewals: usize,
    },
    /// Too little device memory is free to patch safely. The nodes are still stale.
    NoHeadroom,
}

impl Bound<'_> {
    /// Patches the stale nodes. After an error there are no execs.
    pub fn patch(&mut self, budget: usize) -> Result<Patching> {
        let Graph {
            execs: slot, step, ..
        } = &mut *self.graph;
        let mut execs = slot.take().expect("only a built graph is stale");
        let (queue, rules) = (&step.queue, step.queue.driver().rules());
        if rules.patches_leak && !has_headroom(step)? {
            *slot = Some(execs);
            return Ok(Patching::NoHeadroom);
        }
        if rules.patch_when_idle {
            queue.timeline.mark().wait()?;
        }

        let (mut patches, mut renewals) = (0, 0);
        for piece in &mut execs.pieces {
            let Piece::Exec(exec) = piece else { continue };
            let mut due: Vec<usize> = execs.stale.range(exec.ops.clone()).copied().collect();
            if rules.patches_leak {
                renewals += usize::from(exec.renew_if_spent(queue, &mut due, budget)?);
            }
            due.iter().try_for_each(|op| exec.patch(step, *op))?;
            patches += due.len();
        }
        execs.stale.clear();
        *slot = Some(execs);
        Ok(Patching::Done { patches, renewals })
    }
}

fn has_headroom(step: &Placed) -> Result<bool> {
    // A renewal may patch every node.
    let needed = HEADROOM_BYTES + step.ops().len() * HEADROOM_BYTES_PER_PATCH;
    let context = step.queue.context();
    if context.driver.memory()?.0 >= needed {
        return Ok(true);
    }
    context.trim()?;
    Ok(context.driver.memory()?.0 >= needed)
}
