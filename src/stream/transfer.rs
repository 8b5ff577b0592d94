//! Fills, copies, writes and reads. All that can be recorded are kernels, never copy or memset nodes.

use bytemuck::Pod;

use super::step::{Target, noting_failure};
use super::{ByValue, Launch, Stream, Ticket, Value};
use crate::kernel::{Builtins, FILL_PATTERN_BYTES, Rows};
use crate::memory::Block;
use crate::{Buffer, Error, Result};

/// Above this, the copy engine's bandwidth is worth its latency.
const KERNEL_COPY_BYTES: usize = 64 << 10;

/// The shape of a [`Stream::copy_2d`], in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    /// How many rows to copy.
    pub rows: usize,
    /// The length of each.
    pub columns: usize,
    /// From the start of one row to the start of the next, in the destination.
    pub to_pitch: usize,
    /// The same, in the source.
    pub from_pitch: usize,
}

impl Rect {
    /// The elements from the first row's start to the last row's end, which must fit in `len`.
    fn extent(&self, pitch: usize, len: usize) -> Result<usize> {
        if pitch < self.columns {
            return Err(Error::OutOfRange {
                what: "the pitch",
                value: pitch.to_string(),
                range: format!("{}..", self.columns),
            });
        }
        let last_row = |rows: usize| rows.saturating_mul(pitch).saturating_add(self.columns);
        let extent = self.rows.checked_sub(1).map_or(0, last_row);
        same_length("a 2D copy", extent, len.min(extent))?;
        Ok(extent)
    }
}

pub(super) fn same_length(operation: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual {
        return Ok(());
    }
    noting_failure(|| {
        Err(Error::LengthMismatch {
            operation,
            expected,
            actual,
        })
    })
}

fn apart<T: Pod>(to: (&Buffer<T>, usize), from: (&Buffer<T>, usize)) -> Result<()> {
    let bytes = Buffer::<T>::bytes_for;
    if (to.0.span).overlaps(bytes(to.1), &from.0.span, bytes(from.1)) {
        let message = "the two sides of a copy overlap; copy through a third buffer";
        return noting_failure(|| Err(Error::invalid(message)));
    }
    Ok(())
}

impl Stream {
    /// Sets every element of `buffer` to `value`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if `value` is over 64 bytes long and they are not all the same.
    pub fn fill<T: Pod>(&self, buffer: &Buffer<T>, value: T) -> Result<()> {
        let mut unit = bytemuck::bytes_of(&value);
        if unit.iter().all(|byte| *byte == unit[0]) {
            unit = &unit[..1];
        }
        if unit.len() > FILL_PATTERN_BYTES {
            let message = "cannot fill with a value of over 64 bytes; use `write`";
            return noting_failure(|| Err(Error::invalid(message)));
        }
        let pattern: [u8; FILL_PATTERN_BYTES] = std::array::from_fn(|at| unit[at % unit.len()]);
        let bytes = buffer.span.bytes;
        self.launch_checked(
            &self.0.builtins.fill,
            &Launch::from_dims(Builtins::dims(bytes)),
            &[buffer, &bytes, &unit.len(), &ByValue(pattern)],
        )
    }

    /// Copies between two buffers, either of which may be pinned host memory.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], and [`Error::InvalidArgument`] if they overlap.
    pub fn copy<T: Pod>(&self, to: &Buffer<T>, from: &Buffer<T>) -> Result<()> {
        same_length("a copy", to.len(), from.len())?;
        apart((to, to.len()), (from, from.len()))?;
        self.route(|mut target| {
            let to_value = self.resolve_span(&to.span, target.recording())?;
            let from_value = self.resolve_span(&from.span, target.recording())?;
            self.copy_values(target, to_value, from_value, to.span.bytes)
        })
    }

    /// Copies a rectangle. Use views to choose where it starts on each side.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] for a pitch below the row length, [`Error::LengthMismatch`] if a side
    /// is too short, and [`Error::InvalidArgument`] if the ranges that the sides span overlap.
    pub fn copy_2d<T: Pod>(&self, to: &Buffer<T>, from: &Buffer<T>, rect: Rect) -> Result<()> {
        let to_extent = noting_failure(|| rect.extent(rect.to_pitch, to.len()))?;
        let from_extent = noting_failure(|| rect.extent(rect.from_pitch, from.len()))?;
        apart((to, to_extent), (from, from_extent))?;
        let rows = Rows {
            count: if rect.columns == 0 { 0 } else { rect.rows },
            bytes: Buffer::<T>::bytes_for(rect.columns),
            to_pitch: Buffer::<T>::bytes_for(rect.to_pitch),
            from_pitch: Buffer::<T>::bytes_for(rect.from_pitch),
        };
        let launch = Launch::from_dims(Builtins::dims(rows.count * rows.bytes));
        self.launch_checked(&self.0.builtins.copy, &launch, &[to, from, &ByValue(rows)])
    }

    /// Copies `data` from the host. It is taken at once, so the slice is free on return.
    ///
    /// A graph keeps its own copy and writes it at every replay; `run` keeps that copy up to date.
    ///
    /// # Errors
    /// [`Error::LengthMismatch`].
    pub fn write<T: Pod>(&self, to: &Buffer<T>, data: &[T]) -> Result<()> {
        same_length("a write", to.len(), data.len())?;
        let bytes: &[u8] = bytemuck::cast_slice(data);
        self.route(|mut target| {
            let to = self.resolve_span(&to.span, target.recording())?;
            match target {
                Target::Driver(queue) => self.upload_at(queue, to.address(&[]), bytes),
                Target::Recording(recording) => {
                    let from = recording.add_upload(bytes);
                    self.copy_values(Target::Recording(recording), to, from, bytes.len())
                }
            }
        })
    }

    /// Queues a copy to the host. The ticket keeps the bytes, whatever is written afterwards.
    ///
    /// # Errors
    /// [`Error::InsideStep`] under `capture`.
    pub fn read<T: Pod>(&self, buffer: &Buffer<T>) -> Result<Ticket<T>> {
        let (action, bytes) = ("read a buffer on the host", buffer.span.bytes);
        self.on_host(action, |_| Ok(()))?;
        let landing = Block::pinned(self.context(), bytes)?;
        let mark = self.on_host(action, |queue| {
            let from = self.resolve_span(&buffer.span, None)?;
            self.adopt(&landing, None)?;
            let to = Value::Memory(landing.clone(), 0);
            self.copy_values(Target::Driver(queue), to, from, bytes)?;
            self.0.timeline.mark_now()
        })?;
        Ok(Ticket::new(landing, buffer.len(), mark))
    }

    /// Zeroes a whole block.
    pub(crate) fn clear_block(&self, block: &std::sync::Arc<Block>) -> Result<()> {
        let bytes = crate::memory::Span::of(block.clone(), block.bytes);
        self.fill(&Buffer::new(bytes), 0u8)
    }

    fn copy_values(&self, target: Target<'_>, to: Value, from: Value, bytes: usize) -> Result<()> {
        match target {
            Target::Driver(queue) if bytes > KERNEL_COPY_BYTES => {
                let (raw, to, from) = (self.0.timeline.raw, to.address(&[]), from.address(&[]));
                // SAFETY: these are disjoint ranges of `bytes`, in blocks that list this stream as a
                // user, and so are released only after it has finished with them.
                unsafe { self.driver().copy(raw, to, from, bytes) }?;
                self.queued(queue);
                Ok(())
            }
            target => {
                let rows = Value::Plain(bytemuck::bytes_of(&Rows::flat(bytes)).into());
                let args = [to, from, rows].into_iter().collect();
                self.submit(target, &self.0.builtins.copy, Builtins::dims(bytes), args)
            }
        }
    }
}
