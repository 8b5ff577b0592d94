//! The first stage: a step whose closure is running.

use std::sync::Arc;

use super::binding::Binding;
use super::op::{ForeignId, Op, OpList};
use super::recording::{Local, LocalKind};
use super::{Action, Arg, ArgKind, BreakFn, Foreign, Recording, Value, Values};
use crate::backend::{Dims, Raw, RawLaunch};
use crate::kernel::{Builtins, WRITE_BYTES};
use crate::memory::{Block, Handle, LocalId, Moment, Span};
use crate::param::{PatchedCell, PatchedValue};
use crate::queue::Queue;
use crate::sync::thread::noted;
use crate::{Error, Kernel, Result};

/// The call that a step is recorded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Nothing will look at the step again. What cannot be recorded is an error.
    Capture,
    /// The step is recorded again at every call. What cannot be recorded makes it eager.
    Run,
    /// The recording is only compared. What cannot be recorded is an error.
    Check,
}

/// What a bucket's graph tells the recorder of its next step.
pub(crate) struct Guide {
    pub(super) ops: Arc<Vec<Op>>,
    /// For `check`: the call that made the graph, and the memory of its locals that have an address.
    pub(super) origin: Purpose,
    pub(super) addressed: Vec<(usize, Arc<Block>)>,
}

pub(crate) struct Recorder {
    pub queue: Arc<Queue>,
    pub purpose: Purpose,
    /// Tells this step's buffers from those of any other.
    id: Moment,
    addressed_in_graph: Vec<(usize, Arc<Block>)>,
    so_far: Recording,
    /// While the driver captures the stream for a framework: the node of each operation's marker.
    pub markers: Option<Vec<Raw>>,
}

impl Recorder {
    pub fn new(queue: &Arc<Queue>, purpose: Purpose, guide: Option<Guide>) -> Self {
        let (baseline, origin, addressed_in_graph) = match guide {
            Some(guide) if purpose == Purpose::Check => (guide.ops, guide.origin, guide.addressed),
            Some(guide) => (guide.ops, purpose, Vec::new()),
            None => (Arc::default(), purpose, Vec::new()),
        };
        let ops = OpList {
            baseline,
            ..OpList::default()
        };
        Self {
            queue: queue.clone(),
            purpose,
            id: Moment::now(),
            addressed_in_graph,
            markers: None,
            so_far: Recording::new(origin, ops),
        }
    }

    /// Makes a buffer that has no memory yet.
    pub fn add_local(&mut self, bytes: usize) -> Span {
        let handle = Handle::new(Some(LocalId {
            recorder: self.id,
            index: self.so_far.locals.len(),
        }));
        self.push_local(LocalKind::Output(handle.clone()), bytes);
        Span {
            handle,
            offset: 0,
            bytes,
        }
    }

    /// Keeps `bytes` for the next operation, a copy, to read.
    pub fn add_upload(&mut self, bytes: &[u8]) -> Value {
        self.push_local(LocalKind::Upload(bytes.to_vec()), bytes.len());
        Value::Local(self.so_far.locals.len() - 1, 0)
    }

    fn push_local(&mut self, kind: LocalKind, bytes: usize) {
        self.so_far.locals.push(Local {
            kind,
            bytes,
            label: None,
            made_before: self.so_far.ops.len,
            made_at: Moment::now(),
            uses: None,
        });
    }

    /// The index of a buffer that this step made.
    #[inline]
    fn local(&self, handle: &Handle) -> Option<usize> {
        let local = handle.local.filter(|local| local.recorder == self.id)?;
        Some(local.index)
    }

    /// The size of the whole allocation, if this step made it.
    pub fn local_bytes(&self, handle: &Handle) -> Option<usize> {
        Some(self.so_far.locals[self.local(handle)?].bytes)
    }

    /// Pins a buffer that kernels reach through a pointer, and returns the address of its block.
    ///
    /// Under `check`, a buffer of the step has the address that it has in the graph, so that a
    /// table of pointers comes out the same. Nothing will run with it.
    pub fn keep(&mut self, span: &Span) -> Result<usize> {
        let value = self.value_of(span)?;
        let block = span.handle.block().ok_or(Error::Unplaced)?;
        self.so_far.kept.push(block.clone());
        if let Some(local) = value.local() {
            self.so_far.locals[local].kind = LocalKind::Addressed(block.clone());
        }
        let in_graph = value.local().and_then(|local| {
            let at = (self.addressed_in_graph).binary_search_by_key(&local, |(index, _)| *index);
            Some(&self.addressed_in_graph[at.ok()?].1)
        });
        Ok(in_graph.unwrap_or(block).address)
    }

    /// What the next operation records for a buffer.
    #[inline]
    pub fn value_of(&mut self, span: &Span) -> Result<Value> {
        if let Some(index) = self.local(&span.handle) {
            self.so_far.locals[index].note_use(self.so_far.ops.len);
            return Ok(Value::Local(index, span.offset));
        }
        let value = Value::memory(span, &self.queue)?;
        let input = value.block().filter(|block| block.is_leased());
        self.so_far.inputs.extend(input.map(Block::hold));
        Ok(value)
    }

    /// Notes that the next operation has a patched parameter as the argument at `position`, or as
    /// its grid, and returns its present value.
    pub fn bind(&mut self, cell: &Arc<PatchedCell>, position: Option<usize>) -> PatchedValue {
        let (value, version) = cell.read();
        self.so_far.bindings.push(Binding {
            cell: cell.clone(),
            value: value.clone(),
            version,
            op: self.so_far.ops.len,
            position,
        });
        value
    }

    /// As [`value_of`](Self::value_of), for the buffer of a patched parameter. Its binding holds it.
    pub fn value_of_bound(&mut self, span: &Span) -> Result<Value> {
        match self.local(&span.handle) {
            Some(_) => self.value_of(span),
            None => Value::memory(span, &self.queue),
        }
    }

    fn push(&mut self, op: Op) {
        self.so_far.ops.push(op);
        if let Some(markers) = &mut self.markers {
            markers.extend(add_marker(&self.queue).map_err(noted));
        }
    }

    pub fn add_launch(&mut self, kernel: &Kernel, dims: Dims, args: Values) {
        let action = Action::Launch(kernel.clone(), dims);
        self.push(Op { action, args });
    }

    /// `run` cannot tell when a call with no key has changed, so it makes that call a break.
    pub fn add_foreign(&mut self, call: Foreign, args: Values) {
        let Foreign {
            name,
            key,
            closures,
        } = call;
        let (id, lists) = (Arc::new(ForeignId { name, key }), &mut self.so_far.closures);
        let action = if id.key.is_none() && self.so_far.origin == Purpose::Run {
            lists.foreign_breaks.push(closures);
            Action::ForeignBreak(id, lists.foreign_breaks.len() - 1)
        } else {
            lists.foreign.push(closures);
            Action::Foreign(id, lists.foreign.len() - 1)
        };
        self.push(Op { action, args });
    }

    pub fn add_break(&mut self, body: BreakFn) {
        let breaks = &mut self.so_far.closures.breaks;
        let (action, args) = (Action::Break(breaks.len()), Values::new());
        breaks.push(body);
        self.push(Op { action, args });
    }

    /// Records a launch if the baseline has it next, and says whether it did.
    #[inline]
    pub fn repeat(&mut self, kernel: &Kernel, dims: Dims, args: &[&dyn Arg]) -> Result<bool> {
        let (ops, locals) = (&mut self.so_far.ops, &mut self.so_far.locals);
        let Some(op) = ops
            .baseline
            .get(ops.len)
            .filter(|op| op.args.len() == args.len())
        else {
            return Ok(false);
        };
        if !matches!(&op.action, Action::Launch(it, its_dims) if it.is(kernel) && *its_dims == dims)
        {
            return Ok(false);
        }
        for (value, arg) in op.args.iter().zip(args) {
            let span = match (value, arg.source().0) {
                (Value::Plain(known), ArgKind::Plain(bytes)) if **known == *bytes => continue,
                (Value::Plain(known), ArgKind::Pointer(to)) if **known == to.to_ne_bytes() => {
                    continue;
                }
                (Value::Plain(known), ArgKind::Struct(it))
                    if it.fields.is_empty() && **known == *it.bytes =>
                {
                    continue;
                }
                (_, ArgKind::Span(span)) => span,
                (_, ArgKind::Param(slot)) if Arc::ptr_eq(&slot.table, &self.queue.params) => {
                    &slot.span
                }
                _ => return Ok(false),
            };
            let local = span.handle.local.filter(|local| local.recorder == self.id);
            match (value, local, span.handle.block()) {
                (Value::Local(index, offset), Some(local), _)
                    if (*index, *offset) == (local.index, span.offset) =>
                {
                    locals[*index].note_use(ops.len);
                }
                // The output of another step never repeats, because the recording must hold it.
                (Value::Memory(known, offset), None, Some(block))
                    if Arc::ptr_eq(known, block)
                        && *offset == span.offset
                        && !block.is_leased() =>
                {
                    block.users.add(&self.queue.timeline)?;
                }
                _ => return Ok(false),
            }
        }
        ops.len += 1;
        Ok(true)
    }

    /// Ends the step: now it is known which of its buffers outlive it.
    pub fn finish(self) -> Recording {
        let mut recording = self.so_far;
        // A parameter that only its binding holds can never be set, and must not keep its buffer.
        let unreachable = |binding: &mut Binding| Arc::strong_count(&binding.cell) == 1;
        for binding in recording.bindings.extract_if(.., unreachable) {
            if let PatchedValue::Buffer(span) = &binding.value {
                let input = span.handle.block().filter(|block| block.is_leased());
                recording.inputs.extend(input.map(Block::hold));
            }
        }
        for local in &mut recording.locals {
            local.label = match &local.kind {
                LocalKind::Output(handle) => handle.label.get().cloned(),
                LocalKind::Addressed(block) => block.label.get().cloned(),
                _ => None,
            };
            if matches!(&local.kind, LocalKind::Output(handle) if Arc::strong_count(handle) == 1) {
                local.kind = LocalKind::Temporary;
            }
        }
        recording
    }
}

/// Adds a node that does nothing to the graph that the driver is capturing on `queue`.
fn add_marker(queue: &Queue) -> Result<Raw> {
    let zero = 0_usize.to_ne_bytes();
    let launch = RawLaunch {
        function: queue.builtins.write.function(),
        dims: Builtins::dims(0),
        args: &[&zero, &zero, &[0; WRITE_BYTES]],
        overlap: false,
    };
    // SAFETY: these are the kernel's arguments for writing no bytes.
    unsafe { queue.driver().launch(queue.timeline.raw, &launch) }?;
    queue.driver().capture_last_node(queue.timeline.raw)
}
