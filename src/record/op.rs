//! One operation of a step, and how it is issued without a graph.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{BreakFn, ForeignClosures, fields, invoke};
use crate::backend::{Dims, Function, Raw, RawLaunch};
use crate::memory::{Block, Retiring, Span};
use crate::queue::Queue;
use crate::{Error, Kernel, Result};

/// One argument.
#[derive(Clone)]
pub(crate) enum Value {
    Plain(SmallVec<[u8; 16]>),
    /// An offset into memory that exists.
    Memory(Arc<Block>, usize),
    /// An offset into a *local*, a buffer that the step itself makes, given by index.
    Local(usize, usize),
    /// Says that the next value is a [field](fields) of this argument, at this offset.
    Field(usize, usize),
}

pub(crate) type Values = SmallVec<[Value; 6]>;

impl Value {
    #[inline]
    pub fn plain(bytes: &[u8]) -> Self {
        Self::Plain(SmallVec::from_slice(bytes))
    }

    /// A pointer to a buffer that has memory, which `queue` thereby uses.
    #[inline]
    pub fn memory(span: &Span, queue: &Queue) -> Result<Self> {
        let block = span.handle.block().ok_or(Error::Unplaced)?;
        queue.use_block(block)?;
        Ok(Self::Memory(block.clone(), span.offset))
    }

    #[inline]
    pub fn size(&self) -> usize {
        match self {
            Self::Plain(bytes) => bytes.len(),
            _ => size_of::<usize>(),
        }
    }

    /// The address that it stands for, given those of the `locals`. Zero for a plain value.
    #[inline]
    pub fn address(&self, locals: &[usize]) -> usize {
        match self {
            Self::Plain(_) | Self::Field(..) => 0,
            Self::Memory(block, offset) => block.address + offset,
            Self::Local(index, offset) => locals[*index] + offset,
        }
    }

    pub fn block(&self) -> Option<&Arc<Block>> {
        match self {
            Self::Memory(block, _) => Some(block),
            _ => None,
        }
    }

    /// What a kernel could take for an address: a borrowed buffer's, or any aligned 8 plain bytes.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        let (plain, borrowed) = match self {
            Self::Plain(bytes) => (bytes.as_chunks().0, None),
            Self::Memory(block, offset) if block.is_borrowed() => {
                (&[][..], Some(block.address + offset))
            }
            _ => (&[][..], None),
        };
        (plain.iter().copied().map(usize::from_ne_bytes)).chain(borrowed)
    }

    pub(super) fn local(&self) -> Option<usize> {
        match self {
            Self::Local(index, _) => Some(*index),
            _ => None,
        }
    }
}

/// Whether a kernel would see the same bytes. Memory that was borrowed twice has two blocks.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Plain(a), Self::Plain(b)) => a == b,
            (Self::Memory(a, i), Self::Memory(b, j)) => a.address + i == b.address + j,
            (Self::Local(a, i), Self::Local(b, j)) | (Self::Field(a, i), Self::Field(b, j)) => {
                a == b && i == j
            }
            _ => false,
        }
    }
}

/// What an operation does with its arguments. Fills and copies are launches. An index is into the
/// list of the same name in [`Closures`].
#[derive(Clone)]
pub(crate) enum Action {
    Launch(Kernel, Dims),
    /// A library call that goes into the driver's graph.
    Foreign(Arc<ForeignId>, usize),
    /// A library call that is made again at every replay.
    ForeignBreak(Arc<ForeignId>, usize),
    /// Host code that runs at every replay.
    Break(usize),
}

/// What tells one foreign call from another.
#[derive(PartialEq)]
pub(crate) struct ForeignId {
    pub name: String,
    pub key: Option<Vec<u8>>,
}

#[derive(Clone)]
pub(crate) struct Op {
    pub action: Action,
    pub args: Values,
}

/// The user's code in a step. It is kept apart from the operations, which are plain data.
#[derive(Default)]
pub(super) struct Closures {
    pub foreign: Vec<ForeignClosures>,
    pub foreign_breaks: Vec<ForeignClosures>,
    pub breaks: Vec<BreakFn>,
}

/// [`Closures`] that may have run. The foreign ones outlive the work that they queued.
pub(super) struct LiveClosures {
    pub foreign: Vec<Retiring<ForeignClosures>>,
    pub foreign_breaks: Vec<Retiring<ForeignClosures>>,
    pub breaks: Vec<BreakFn>,
}

impl Closures {
    pub fn on(self, queue: &Queue) -> LiveClosures {
        let tied = |list: Vec<_>| list.into_iter().map(|it| queue.retiring(it)).collect();
        LiveClosures {
            foreign: tied(self.foreign),
            foreign_breaks: tied(self.foreign_breaks),
            breaks: self.breaks,
        }
    }
}

impl Op {
    pub fn name(&self) -> &str {
        match &self.action {
            Action::Launch(kernel, _) => kernel.name(),
            Action::Foreign(id, _) | Action::ForeignBreak(id, _) => &id.name,
            Action::Break(_) => "eager break",
        }
    }

    /// Whether a graph is split here.
    pub fn is_break(&self) -> bool {
        matches!(self.action, Action::ForeignBreak(..) | Action::Break(_))
    }

    /// Whether another library made its nodes, so that only a new capture can change them.
    pub fn is_foreign(&self) -> bool {
        match &self.action {
            Action::Launch(kernel, _) => matches!(kernel.function(), Function::Found(_)),
            action => matches!(action, Action::Foreign(..)),
        }
    }

    /// Runs the operation eagerly. A foreign call that a graph would hold goes on `capture_stream`
    /// if there is one, so that its library sets itself up for that stream.
    ///
    /// # Safety
    /// It was recorded on `queue`, and `locals` are the addresses of memory that holds its locals.
    pub(super) unsafe fn issue(
        &self,
        queue: &Queue,
        locals: &[usize],
        closures: &mut LiveClosures,
        capture_stream: Option<Raw>,
    ) -> Result<()> {
        let (call, detour) = match self.action {
            Action::Launch(ref kernel, dims) => {
                let mut issuer = queue.lock()?;
                // SAFETY: the user vouched for the launch, recording it made the stream a user of
                // all that it names, and the caller vouches for the locals.
                return with_raw(kernel, dims, &self.args, locals, |it| unsafe {
                    issuer.launch(it)
                });
            }
            Action::Break(index) => return closures.breaks[index](),
            Action::Foreign(_, index) => (&mut closures.foreign[index], capture_stream),
            Action::ForeignBreak(_, index) => (&mut closures.foreign_breaks[index], None),
        };
        let addresses = self.args.iter().map(|arg| arg.address(locals));
        queue.call_library(detour, |stream| {
            invoke(&mut call.body, queue, stream, addresses)
        })?
    }
}

/// Calls `body` with a launch's arguments as bytes. Its `overlap` says whether the kernel opted in.
#[inline]
pub(crate) fn with_raw<T>(
    kernel: &Kernel,
    dims: Dims,
    args: &[Value],
    locals: &[usize],
    body: impl FnOnce(&RawLaunch<'_>) -> T,
) -> T {
    let filled = fields::filled(args, locals);
    let args = filled.as_deref().unwrap_or(args);
    let address = |arg: &Value| arg.address(locals).to_ne_bytes();
    let addresses: SmallVec<[_; 24]> = args.iter().map(address).collect();
    let bytes = args.iter().zip(&addresses).map(|(arg, address)| match arg {
        Value::Plain(bytes) => &bytes[..],
        _ => &address[..],
    });
    body(&RawLaunch {
        function: kernel.function(),
        dims,
        args: &bytes.collect::<SmallVec<[_; 24]>>(),
        overlap: kernel.may_overlap(),
    })
}

/// The operations of a new step, kept as differences from those of an earlier one.
///
/// Under `run` nearly every launch repeats the one in its place in the *baseline*. Such a launch is
/// only counted: it takes no share of its kernel or buffers, and needs no check and no comparison.
#[derive(Default)]
pub(crate) struct OpList {
    pub baseline: Arc<Vec<Op>>,
    /// The operations that do not repeat the baseline, each with its index, in order.
    pub written: Vec<(usize, Op)>,
    pub len: usize,
}

impl FromIterator<Op> for OpList {
    fn from_iter<I: IntoIterator<Item = Op>>(ops: I) -> Self {
        let mut list = Self::default();
        ops.into_iter().for_each(|op| list.push(op));
        list
    }
}

impl OpList {
    pub fn push(&mut self, op: Op) {
        self.written.push((self.len, op));
        self.len += 1;
    }

    pub fn get(&self, index: usize) -> Option<&Op> {
        match self.written.binary_search_by_key(&index, |(at, _)| *at) {
            Ok(found) => Some(&self.written[found].1),
            Err(_) => self.baseline.get(index).filter(|_| index < self.len),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Op> {
        let mut written = self.written.iter().peekable();
        (0..self.len).map(move |index| match written.next_if(|(at, _)| *at == index) {
            Some((_, op)) => op,
            None => &self.baseline[index],
        })
    }

    /// Writes every operation out, and lets go of the baseline and of what only that pins.
    pub fn detach(&mut self) {
        let baseline = std::mem::take(&mut self.baseline);
        if self.written.len() < self.len {
            let mut written = std::mem::take(&mut self.written).into_iter().peekable();
            let op = |index| {
                (written.next_if(|(at, _)| *at == index))
                    .unwrap_or_else(|| (index, baseline[index].clone()))
            };
            self.written = (0..self.len).map(op).collect();
        }
    }

    pub fn into_vec(mut self) -> Vec<Op> {
        self.detach();
        self.written.into_iter().map(|(_, op)| op).collect()
    }
}
