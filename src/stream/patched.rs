//! Patched parameters: ordinary arguments and grids that a replay brings up to date in the graph.

use std::fmt::{self, Debug};
use std::ops::RangeBounds;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use bytemuck::Pod;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::argument::{Kind, Source};
use super::param::settable;
use super::range::Valid;
use super::transfer::same_length;
use super::{Action, Arg, Recording, Stream, Value};
use crate::memory::Span;
use crate::{Buffer, Dim3, Error, Result};

#[derive(Clone)]
pub(super) enum Content {
    Plain(SmallVec<[u8; 16]>),
    Buffer(Span),
    Grid(Dim3),
}

impl Content {
    pub fn into_value(self, stream: &Stream) -> Result<Value> {
        match self {
            Self::Plain(bytes) => Ok(Value::Plain(bytes)),
            Self::Buffer(span) => stream.resolve_span(&span, None),
            Self::Grid(_) => unreachable!("a patched grid is not an `Arg`"),
        }
    }

    pub fn into_grid(self) -> Dim3 {
        match self {
            Self::Grid(grid) => grid,
            _ => unreachable!("only a patched grid goes into a `Launch`"),
        }
    }
}

pub(super) struct Cell {
    version: AtomicU64,
    content: Mutex<Content>,
    /// The length of the first buffer, which is what launches were vouched for.
    least_len: usize,
}

impl Cell {
    fn read(&self) -> (Content, u64) {
        let content = self.content.lock();
        (content.clone(), self.version.load(Acquire))
    }

    /// The present content. A recording notes that its next operation has it as the argument at
    /// `position`, or as its grid.
    pub fn bind(
        self: &Arc<Self>,
        recording: Option<&mut Recording>,
        position: Option<usize>,
    ) -> Content {
        let (content, version) = self.read();
        if let Some(recording) = recording {
            recording.bindings.push(Binding {
                cell: self.clone(),
                version,
                op: recording.len,
                position,
            });
        }
        content
    }
}

/// One use of a patched parameter in a recording.
pub(crate) struct Binding {
    cell: Arc<Cell>,
    version: u64,
    op: usize,
    position: Option<usize>,
}

impl Recording {
    /// Takes in the patched parameters that were set, and adds the launches that changed to `dirty`.
    #[inline]
    pub fn refresh_bindings(&mut self, stream: &Stream, dirty: &mut Vec<usize>) -> Result<()> {
        for binding in &mut self.bindings {
            if binding.cell.version.load(Acquire) == binding.version {
                continue;
            }
            let (content, version) = binding.cell.read();
            let op = &mut self.ops[binding.op];
            let changed = match (binding.position, &mut op.action) {
                (Some(position), _) => {
                    let value = content.into_value(stream)?;
                    let old = std::mem::replace(&mut op.args[position], value);
                    old != op.args[position]
                }
                (None, Action::Launch(kernel, dims)) => {
                    let mut new = *dims;
                    new.grid = content.into_grid();
                    kernel.check_dims(new)?;
                    std::mem::replace(dims, new) != new
                }
                (None, _) => unreachable!("only a launch has a grid"),
            };
            binding.version = version;
            dirty.extend(changed.then_some(binding.op));
        }
        Ok(())
    }
}

/// A scalar, buffer or grid that an unmodified kernel takes as usual, and that may change between
/// replays. A replay patches just the nodes whose value changed. Clones share the value.
///
/// On HIP a patch waits for the stream and takes device memory for a while, so use a
/// [`Param`](crate::Param) for what changes at every token.
pub struct Patched<T> {
    pub(super) cell: Arc<Cell>,
    valid: Valid<T>,
}

impl<T> Patched<T> {
    fn new(content: Content, least_len: usize) -> Self {
        Self {
            cell: Arc::new(Cell {
                version: 0.into(),
                content: Mutex::new(content),
                least_len,
            }),
            valid: Valid::ANY,
        }
    }

    fn replace(&self, content: Content) -> Result<()> {
        settable()?;
        let mut slot = self.cell.content.lock();
        let old = std::mem::replace(&mut *slot, content);
        self.cell.version.fetch_add(1, AcqRel);
        drop((slot, old));
        Ok(())
    }
}

impl<T: Pod> Patched<T> {
    /// A value that kernels take by value.
    pub fn scalar(value: T) -> Self {
        Self::new(Content::Plain(bytemuck::bytes_of(&value).into()), 0)
    }

    /// Makes this handle, and clones made from it later, refuse values outside `range`.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if the present value is outside it.
    pub fn within(
        mut self,
        range: impl RangeBounds<T> + Debug + Send + Sync + 'static,
    ) -> Result<Self>
    where
        T: PartialOrd + Debug,
    {
        self.valid = self.valid.within(range);
        if let (Content::Plain(bytes), _) = self.cell.read() {
            self.valid.check(&bytemuck::pod_read_unaligned(&bytes))?;
        }
        Ok(self)
    }

    /// Sets what later launches and replays see.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] and [`Error::InsideStep`].
    pub fn set(&self, value: T) -> Result<()> {
        self.valid.check(&value)?;
        self.replace(Content::Plain(bytemuck::bytes_of(&value).into()))
    }
}

impl<T: Pod> Patched<Buffer<T>> {
    /// A buffer that can be exchanged for another at least as long.
    pub fn buffer(buffer: &Buffer<T>) -> Self {
        Self::new(Content::Buffer(buffer.span.clone()), buffer.len())
    }

    /// Binds another buffer. A graph lets go of the old one at its next replay.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`] if it is shorter than the first, [`Error::Unplaced`] and
    /// [`Error::InsideStep`].
    pub fn set(&self, buffer: &Buffer<T>) -> Result<()> {
        let least = self.cell.least_len;
        same_length("a rebound buffer", least, buffer.len().min(least))?;
        buffer.span.handle.block().ok_or(Error::Unplaced)?;
        self.replace(Content::Buffer(buffer.span.clone()))
    }
}

impl Patched<Dim3> {
    /// A grid for [`Launch::patched`](crate::Launch::patched).
    pub fn grid(grid: impl Into<Dim3>) -> Self {
        Self::new(Content::Grid(grid.into()), 0)
    }

    /// Sets the grid of later launches and replays, which check it against the device's limits.
    ///
    /// # Errors
    /// [`Error::InsideStep`].
    pub fn set(&self, grid: impl Into<Dim3>) -> Result<()> {
        self.replace(Content::Grid(grid.into()))
    }
}

impl<T: Pod> Arg for Patched<T> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Patched(&self.cell))
    }
}

impl<T: Pod> Arg for Patched<Buffer<T>> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Patched(&self.cell))
    }
}

impl<T> Clone for Patched<T> {
    fn clone(&self) -> Self {
        Self {
            cell: self.cell.clone(),
            valid: self.valid.clone(),
        }
    }
}

impl<T> Debug for Patched<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Patched<{}>", std::any::type_name::<T>())
    }
}
