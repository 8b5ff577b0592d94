//! The driver's executable graphs, and patching them.
//!
//! Where patches leak, an exec is replaced by a fresh one at a budget. That one starts with the
//! values of the capture, so every node that was ever patched is patched again.

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Graph;
use crate::backend::{Driver, Raw};
use crate::stream::{Action, Op, with_raw};
use crate::{Result, Stream};

/// With less than this free, plus a share for each node, a patch on HIP could crash or be dropped.
const HEADROOM_BYTES: usize = 16 << 20;
/// Reports put one patch at up to 5.7 KiB (ROCm/rocm-systems issue 10713).
const HEADROOM_BYTES_PER_PATCH: usize = 8 << 10;

/// A step with no breaks is one piece.
pub(super) type Pieces = SmallVec<[Piece; 1]>;

pub(super) enum Piece {
    Exec(Exec),
    /// The index of an operation that runs eagerly.
    Break(usize),
}

/// A captured graph. It must outlive every patch of its execs.
pub(super) struct Source {
    driver: Arc<dyn Driver>,
    raw: Raw,
}

impl Source {
    pub fn new(driver: &Arc<dyn Driver>, raw: Raw) -> Self {
        let driver = driver.clone();
        Self { driver, raw }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let _ = self.driver.graph_destroy(self.raw);
    }
}

struct Instance {
    raw: Raw,
    source: Arc<Source>,
}

impl Instance {
    fn new(stream: &Stream, source: Arc<Source>, nodes: usize) -> Result<Self> {
        let (driver, timeline) = (stream.driver(), stream.timeline());
        let raw = {
            let _one_at_a_time = driver.capture_gate().map(|gate| gate.write());
            driver.graph_instantiate(source.raw, nodes, timeline.raw)?
        };
        timeline.note_work();
        Ok(Self { raw, source })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.source.driver.exec_destroy(self.raw);
    }
}

/// An unbroken run of operations, instantiated.
pub(super) struct Exec {
    instance: Instance,
    first_op: usize,
    /// The node of each launch. A foreign call's nodes are never patched.
    nodes: Vec<Option<Raw>>,
    ever_patched: BTreeSet<usize>,
    patches: usize,
}

impl Exec {
    pub fn new(
        stream: &Stream,
        source: Source,
        first_op: usize,
        nodes: Vec<Option<Raw>>,
    ) -> Result<Self> {
        Ok(Self {
            instance: Instance::new(stream, Arc::new(source), nodes.len())?,
            first_op,
            nodes,
            ever_patched: BTreeSet::new(),
            patches: 0,
        })
    }

    pub fn raw(&self) -> Raw {
        self.instance.raw
    }
}

/// What bringing a graph up to date took.
pub(crate) enum Patching {
    Done {
        patches: usize,
        renewals: usize,
    },
    /// Too little device memory is free to patch safely. The nodes are still out of date.
    NoHeadroom,
}

impl Graph {
    pub fn is_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    /// Notes that operations have changed. A captured foreign call can only be captured again.
    pub(super) fn mark_dirty(&mut self, ops: &[usize]) {
        if self.any_foreign(ops) {
            self.unbuild();
        } else if self.is_built() {
            let launches = ops.iter().filter(|op| !self.recording.ops[**op].is_break());
            self.dirty.extend(launches);
        }
    }

    pub(super) fn any_foreign(&self, ops: &[usize]) -> bool {
        (ops.iter()).any(|op| matches!(self.recording.ops[*op].action, Action::Foreign(_)))
    }

    /// Patches the nodes that are out of date. After an error the execs must be thrown away.
    pub fn patch(&mut self, budget: usize) -> Result<Patching> {
        self.dirty.sort_unstable();
        self.dirty.dedup();
        let (stream, recording) = (&self.stream, &self.recording);
        let (driver, rules) = (stream.driver(), stream.driver().rules());
        if rules.patches_leak && !self.has_headroom()? {
            return Ok(Patching::NoHeadroom);
        }
        if rules.patch_when_idle {
            stream.timeline().mark().wait()?;
        }

        let (mut patches, mut renewals) = (0, 0);
        for piece in self.pieces.iter_mut().flatten() {
            let Piece::Exec(exec) = piece else { continue };
            let before = |op: usize| self.dirty.partition_point(|dirty| *dirty < op);
            let mut due =
                &self.dirty[before(exec.first_op)..before(exec.first_op + exec.nodes.len())];
            let all_patched: Vec<usize>;
            if rules.patches_leak {
                exec.ever_patched.extend(due);
                exec.patches += due.len();
                if exec.patches > budget.saturating_add(exec.ever_patched.len()) {
                    let fresh =
                        Instance::new(stream, exec.instance.source.clone(), exec.nodes.len())?;
                    stream.retire(std::mem::replace(&mut exec.instance, fresh));
                    stream.context().collect();
                    all_patched = exec.ever_patched.iter().copied().collect();
                    (due, exec.patches) = (&all_patched, all_patched.len());
                    renewals += 1;
                }
            }
            for &op in due {
                let (Op { action, args }, node) =
                    (&recording.ops[op], exec.nodes[op - exec.first_op]);
                let (Action::Launch(kernel, dims), Some(node)) = (action, node) else {
                    unreachable!("only launches are marked for patching")
                };
                with_raw((kernel, *dims), args, &recording.homes, false, |launch| {
                    driver.exec_patch(exec.raw(), node, launch)
                })?;
            }
            patches += due.len();
        }
        self.dirty.clear();
        Ok(Patching::Done { patches, renewals })
    }

    fn has_headroom(&self) -> Result<bool> {
        // A renewal may patch every node.
        let needed = HEADROOM_BYTES + self.launches() * HEADROOM_BYTES_PER_PATCH;
        let context = self.stream.context();
        if context.driver.memory()?.0 >= needed {
            return Ok(true);
        }
        context.trim()?;
        Ok(context.driver.memory()?.0 >= needed)
    }
}
