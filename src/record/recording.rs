//! The second stage: a finished step whose buffers have no memory yet. It can run once as it is,
//! with no more memory than calling the step eagerly would have taken.

use std::sync::Arc;

use super::binding::Binding;
use super::op::{Closures, OpList};
use super::{Purpose, Value};
use crate::memory::{Block, Handle, Hold, Moment, size_class};
use crate::queue::Queue;
use crate::{Error, Result};

pub(crate) struct Recording {
    /// The call whose rules it was recorded under.
    pub(super) origin: Purpose,
    pub ops: OpList,
    pub locals: Vec<Local>,
    pub(super) closures: Closures,
    /// Memory that kernels reach through pointers.
    pub kept: Vec<Arc<Block>>,
    /// Whether borrowed buffers count as its memory. In a framework's step they are mere views.
    pub counts_borrowed: bool,
    /// The outputs of other steps that it names.
    pub(super) inputs: Vec<Hold>,
    pub(super) bindings: Vec<Binding>,
}

/// A buffer that the step made.
#[derive(Clone)]
pub(crate) struct Local {
    pub kind: LocalKind,
    pub bytes: usize,
    pub label: Option<Arc<str>>,
    /// The index of the first operation after it was made.
    pub made_before: usize,
    pub made_at: Moment,
    /// The first and last operations that name it.
    pub uses: Option<(usize, usize)>,
}

#[derive(Clone)]
pub(crate) enum LocalKind {
    /// It outlives the step. While the step is being recorded, any local may yet.
    Output(Arc<Handle>),
    /// It ended with the step.
    Temporary,
    /// It got memory at once, because its address was asked for or it is unpooled.
    Addressed(Arc<Block>),
    /// The engine's copy of bytes that the step wrote from the host.
    Upload(Vec<u8>),
}

impl Local {
    /// Notes that operation `op`, the latest, names it.
    #[inline]
    pub fn note_use(&mut self, op: usize) {
        self.uses.get_or_insert((op, op)).1 = op;
    }
}

impl Recording {
    pub fn new(origin: Purpose, ops: OpList) -> Self {
        Self {
            origin,
            ops,
            locals: Vec::new(),
            closures: Closures::default(),
            kept: Vec::new(),
            counts_borrowed: true,
            inputs: Vec::new(),
            bindings: Vec::new(),
        }
    }

    /// Takes a longer list of operations, in which its present ones are at `places`.
    pub fn spread(&mut self, ops: OpList, places: &[usize]) {
        self.ops = ops;
        for local in &mut self.locals {
            let before = local.made_before.checked_sub(1);
            local.made_before = before.map_or(0, |before| places[before] + 1);
            // A buffer whose address was taken may be named by no operation.
            let moved = |op: usize| places.get(op).copied().unwrap_or(usize::MAX);
            local.uses = local.uses.map(|(first, last)| (moved(first), moved(last)));
        }
        for binding in &mut self.bindings {
            binding.op = places[binding.op];
        }
    }

    /// Lets go of the graph that guided it.
    pub fn detach(&mut self) {
        self.ops.detach();
    }

    /// What a graph of it would keep alive by itself, apart from scratch.
    pub fn own_bytes(&self) -> usize {
        let uploads = self
            .locals
            .iter()
            .filter(|it| matches!(it.kind, LocalKind::Upload(_)));
        let named = self
            .ops
            .iter()
            .flat_map(|op| &op.args)
            .filter_map(Value::block);
        let blocks = Block::distinct(named.chain(&self.kept));
        let orphans =
            blocks.filter(|it| it.is_orphan() && (self.counts_borrowed || !it.is_borrowed()));
        (uploads
            .map(|local| size_class(local.bytes))
            .chain(orphans.map(|block| block.bytes)))
        .sum()
    }

    /// The most that [`issue_once`](Self::issue_once) allocates at any one time.
    pub fn peak_bytes(&self) -> usize {
        let mut changes = Vec::new();
        for local in &self.locals {
            let bytes = size_class(local.bytes) as i128;
            match (&local.kind, local.uses) {
                (LocalKind::Output(_), _) => changes.push((local.made_before, bytes)),
                (LocalKind::Temporary, Some((_, last))) => {
                    changes.extend([(local.made_before, bytes), (last + 1, -bytes)]);
                }
                _ => {}
            }
        }
        changes.sort_unstable();
        let totals = changes.iter().scan(0, |total, (_, change)| {
            *total += change;
            Some(*total)
        });
        usize::try_from(totals.max().unwrap_or(0)).unwrap_or(usize::MAX)
    }

    /// Runs the step eagerly. Each buffer is allocated where the step made it, and each operation
    /// lets go of its memory as soon as it is queued.
    pub fn issue_once(self, queue: &Queue) -> Result<()> {
        let mut closures = self.closures.on(queue);
        let mut memory = EagerMemory {
            queue,
            addresses: Vec::with_capacity(self.locals.len()),
            blocks: Vec::with_capacity(self.locals.len()),
            locals: self.locals,
            published: 0,
            kept: self.kept,
            inputs: self.inputs,
        };
        for (index, op) in self.ops.into_vec().into_iter().enumerate() {
            memory.allocate_before(index)?;
            if op.is_break() {
                memory.publish();
            }
            match op.args.get(1).and_then(|from| memory.upload(from)) {
                // SAFETY: only `Stream::write` names an upload, as the source of a copy to a buffer
                // of that length, which the operation or `memory` holds.
                Some(bytes) => unsafe {
                    queue
                        .lock()?
                        .upload(op.args[0].address(&memory.addresses), bytes)
                },
                // SAFETY: it was recorded on this stream, and every local made so far has memory.
                None => unsafe { op.issue(queue, &memory.addresses, &mut closures, None) },
            }?;
            op.args
                .iter()
                .for_each(|arg| memory.release_after(index, arg));
        }
        memory.allocate_before(usize::MAX)?;
        // Other streams wait for the whole step, as they do for the outputs of a graph.
        memory.published = 0;
        memory.publish();
        Ok(())
    }
}

/// The memory of a recording that is being issued once. Its lists grow as locals are reached.
struct EagerMemory<'a> {
    queue: &'a Queue,
    locals: Vec<Local>,
    addresses: Vec<usize>,
    blocks: Vec<Option<Arc<Block>>>,
    published: usize,
    kept: Vec<Arc<Block>>,
    inputs: Vec<Hold>,
}

impl EagerMemory<'_> {
    fn allocate_before(&mut self, op: usize) -> Result<()> {
        while let Some(local) = self.locals.get_mut(self.blocks.len())
            && local.made_before <= op
        {
            let (bytes, made_at, is_used) = (local.bytes, local.made_at, local.uses.is_some());
            // The user may reach any other kind without naming it, so its last use says nothing.
            local
                .uses
                .take_if(|_| !matches!(local.kind, LocalKind::Temporary));
            let block = match std::mem::replace(&mut local.kind, LocalKind::Temporary) {
                LocalKind::Output(handle) => {
                    Some(handle.place(self.allocate(bytes, made_at)?).clone())
                }
                LocalKind::Temporary if is_used => Some(self.allocate(bytes, made_at)?),
                LocalKind::Temporary => None,
                LocalKind::Addressed(block) => Some(block),
                upload @ LocalKind::Upload(_) => {
                    local.kind = upload;
                    None
                }
            };
            self.addresses
                .push(block.as_ref().map_or(0, |block| block.address));
            self.blocks.push(block);
        }
        Ok(())
    }

    /// If memory is short, first lets go of what the step had dropped when it made this buffer.
    fn allocate(&mut self, bytes: usize, made_at: Moment) -> Result<Arc<Block>> {
        match self.queue.allocate(bytes) {
            Err(Error::OutOfMemory { .. }) => {
                let is_dead = |block: &Block| block.was_orphan_at(made_at);
                self.kept.retain(|block| !is_dead(block));
                self.inputs.retain(|hold| !is_dead(&hold.lease().block));
                for (block, local) in self.blocks.iter_mut().zip(&self.locals) {
                    block.take_if(|block| local.uses.is_none() && is_dead(block));
                }
                self.queue.allocate(bytes)
            }
            outcome => outcome,
        }
    }

    fn upload(&self, arg: &Value) -> Option<&[u8]> {
        match &self.locals[arg.local()?].kind {
            LocalKind::Upload(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// Lets go of a temporary whose last use was `op`.
    fn release_after(&mut self, op: usize, arg: &Value) {
        if let Some(index) = arg.local()
            && self.locals[index].uses.is_some_and(|(_, last)| last == op)
        {
            self.blocks[index] = None;
        }
    }

    /// Makes other streams wait for what has been queued before they use the new buffers.
    fn publish(&mut self) {
        for block in self.blocks[self.published..].iter().flatten() {
            block.users.ready_after(&self.queue.timeline);
        }
        self.published = self.blocks.len();
    }
}
