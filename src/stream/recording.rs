//! A step as a host-side list of operations. It holds a share of every kernel and allocation that
//! it names, which is how a graph pins them.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use super::patched::Binding;
use super::{Foreign, Purpose, Stream};
use crate::backend::Dims;
use crate::memory::{Block, Handle, LocalId, Span};
use crate::{Kernel, Result};

/// One argument.
#[derive(Clone)]
pub(crate) enum Value {
    Plain(SmallVec<[u8; 16]>),
    /// An offset into memory that exists.
    Memory(Arc<Block>, usize),
    /// An offset into one of the recording's locals, given by index.
    Local(usize, usize),
}

impl Value {
    /// The common sizes are copied without a call to `memcpy`.
    #[inline(always)]
    pub fn plain(bytes: &[u8]) -> Self {
        let word = match *bytes {
            [a, b, c, d] => [a, b, c, d, 0, 0, 0, 0],
            [a, b, c, d, e, f, g, h] => [a, b, c, d, e, f, g, h],
            _ => return Self::Plain(SmallVec::from_slice(bytes)),
        };
        Self::Plain(SmallVec::from_buf_and_len(
            bytemuck::cast([word, [0; 8]]),
            bytes.len(),
        ))
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Plain(bytes) => bytes.len(),
            _ => size_of::<usize>(),
        }
    }

    /// The address that it stands for, once the locals have `homes`. Zero for a plain value.
    #[inline]
    pub fn address(&self, homes: &[Home]) -> usize {
        match self {
            Self::Plain(_) => 0,
            Self::Memory(block, offset) => block.address + offset,
            Self::Local(index, offset) => homes[*index].address() + offset,
        }
    }
}

impl PartialEq for Value {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Plain(a), Self::Plain(b)) => a == b,
            (Self::Memory(a, i), Self::Memory(b, j)) => Arc::ptr_eq(a, b) && i == j,
            (Self::Local(a, i), Self::Local(b, j)) => a == b && i == j,
            _ => false,
        }
    }
}

pub(crate) type Values = SmallVec<[Value; 6]>;
pub(crate) type BreakFn = Box<dyn FnMut(&Stream) -> Result<()> + Send>;

/// What an operation does with its arguments. Fills and copies are launches.
pub(crate) enum Action {
    Launch(Kernel, Dims),
    /// A library call that goes into the driver's graph.
    Foreign(Box<Foreign>),
    /// A library call that is made again at every replay.
    ForeignBreak(Box<Foreign>),
    /// Host code that runs at every replay. Empty only in a graph that `run` is about to update.
    Break(Option<BreakFn>),
}

pub(crate) struct Op {
    pub action: Action,
    pub args: Values,
}

impl Op {
    pub fn name(&self) -> &str {
        match &self.action {
            Action::Launch(kernel, _) => kernel.name(),
            Action::Foreign(foreign) | Action::ForeignBreak(foreign) => &foreign.name,
            Action::Break(_) => "eager break",
        }
    }

    pub fn is_break(&self) -> bool {
        matches!(self.action, Action::ForeignBreak(_) | Action::Break(_))
    }
}

/// What became of a buffer made inside the step.
pub(crate) enum LocalKind {
    /// Still recording, or it outlives the step. The handle goes once it has been given memory.
    Output(Option<Arc<Handle>>),
    /// It ended with the step, and shares the scratch arena.
    Scratch,
    /// Its address was asked for, so it got memory at once.
    Fixed(Arc<Block>),
    /// The engine's copy of bytes that the step wrote from the host.
    Upload(Vec<u8>),
}

pub(crate) struct Local {
    pub kind: LocalKind,
    pub bytes: usize,
    pub label: Option<Arc<str>>,
    /// The first and last operations that name it.
    pub lifetime: Option<(usize, usize)>,
}

impl Local {
    /// Notes that operation `op`, the latest, names it.
    #[inline]
    pub(super) fn touch(&mut self, op: usize) {
        self.lifetime.get_or_insert((op, op)).1 = op;
    }
}

/// Where a local lives.
#[derive(Clone)]
pub(crate) struct Home {
    pub block: Arc<Block>,
    pub offset: usize,
}

impl Home {
    pub fn address(&self) -> usize {
        self.block.address + self.offset
    }
}

#[derive(Default)]
pub(crate) struct Recording {
    pub(super) id: u64,
    pub purpose: Purpose,
    /// Until it is sealed, the rest of an [`Echo`](super::Echo) may follow the step's own.
    pub ops: Vec<Op>,
    /// How many operations the step has made.
    pub(super) len: usize,
    /// The id of the recording whose echo it started from, or 0.
    pub(super) follows: u64,
    /// The operations that did not come from the echo, in order.
    pub(super) written: Vec<usize>,
    pub locals: Vec<Local>,
    /// One for each local, once they are placed.
    pub homes: Vec<Home>,
    /// Memory that kernels reach through pointers.
    pub kept: Vec<Arc<Block>>,
    /// The outputs of other steps that it names, each with the lease that it saw.
    pub leased: Vec<(Arc<Block>, u64)>,
    /// Their buffers, until the step has been queued, so that no other thread's `run` reuses them.
    pub inputs: Vec<Arc<Handle>>,
    pub bindings: Vec<Binding>,
}

impl Recording {
    /// Lets go of everything, and keeps the lists' capacity.
    pub fn clear(&mut self) {
        (self.len, self.follows) = (0, 0);
        self.ops.clear();
        self.written.clear();
        self.locals.clear();
        self.homes.clear();
        self.kept.clear();
        self.leased.clear();
        self.inputs.clear();
        self.bindings.clear();
    }

    /// Readies an empty recording for a new step.
    pub fn begin(&mut self, purpose: Purpose) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        self.id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        self.purpose = purpose;
    }

    /// Makes a buffer that has no memory yet.
    pub(super) fn add_local(&mut self, bytes: usize) -> Span {
        let handle = Handle::new(Some(LocalId {
            recording: self.id,
            index: self.locals.len(),
        }));
        self.push_local(LocalKind::Output(Some(handle.clone())), bytes);
        Span {
            handle,
            offset: 0,
            bytes,
        }
    }

    /// Keeps `bytes` for the next operation to read.
    pub(super) fn add_upload(&mut self, bytes: &[u8]) -> Value {
        self.push_local(LocalKind::Upload(bytes.to_vec()), bytes.len());
        Value::Local(self.locals.len() - 1, 0)
    }

    fn push_local(&mut self, kind: LocalKind, bytes: usize) {
        self.locals.push(Local {
            kind,
            bytes,
            label: None,
            lifetime: None,
        });
    }

    /// Holds a buffer that the step names, if it is the output of another step.
    #[inline]
    pub(super) fn hold_if_output(&mut self, handle: &Arc<Handle>) {
        if handle.block().is_some_and(|block| block.lease() > 0) {
            self.inputs.push(handle.clone());
        }
    }

    /// Adds the step's next operation.
    #[inline(always)]
    pub(super) fn push(&mut self, op: Op) {
        match self.ops.get_mut(self.len) {
            Some(echoed) => *echoed = op,
            None => self.ops.push(op),
        }
        self.written.push(self.len);
        self.len += 1;
    }

    /// Ends the step: now it is known which of its buffers outlive it.
    pub(super) fn seal(&mut self) {
        self.ops.truncate(self.len);
        for local in &mut self.locals {
            let LocalKind::Output(Some(handle)) = &local.kind else {
                continue;
            };
            local.label = handle.label.get().cloned();
            if let Some(block) = handle.block() {
                local.kind = LocalKind::Fixed(block.clone());
            } else if Arc::strong_count(handle) == 1 {
                local.kind = LocalKind::Scratch;
            }
        }
    }

    /// Every allocation that it pins, with repeats.
    pub fn blocks(&self) -> impl Iterator<Item = &Arc<Block>> {
        let args = self.ops.iter().flat_map(|op| &op.args);
        let named = args.filter_map(|arg| match arg {
            Value::Memory(block, _) => Some(block),
            _ => None,
        });
        let homes = self.homes.iter().map(|home| &home.block);
        named.chain(homes).chain(&self.kept)
    }

    /// The total size of those of `blocks` that count, each taken once.
    pub fn bytes_of<'a>(
        blocks: impl Iterator<Item = &'a Arc<Block>>,
        counts: fn(&Block) -> bool,
    ) -> usize {
        let mut seen = HashSet::new();
        let distinct = blocks.filter(|block| counts(block) && seen.insert(Arc::as_ptr(block)));
        distinct.map(|block| block.bytes).sum()
    }
}
