//! Fills, copies, writes and reads. All that can be recorded are kernels, never copy or memset nodes.

use bytemuck::Pod;

use super::step::Target;
use super::{Launch, Stream, Ticket};
use crate::kernel::{Builtins, FILL_PATTERN_BYTES, Rows};
use crate::memory::{Block, same_length};
use crate::record::Value;
use crate::sync::thread::noted;
use crate::{Buffer, ByValue, Error, Result};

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

fn apart<T: Pod>(to: (&Buffer<T>, usize), from: (&Buffer<T>, usize)) -> Result<()> {
    let bytes = Buffer::<T>::bytes_for;
    if (to.0.span).overlaps(bytes(to.1), &from.0.span, bytes(from.1)) {
        let message = "the two sides of a copy overlap; copy through a third buffer";
        return Err(noted(Error::invalid(message)));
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
            return Err(noted(Error::invalid(message)));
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
            let to_value = target.value_of(&to.span)?;
            let from_value = target.value_of(&from.span)?;
            self.copy_values(target, to_value, from_value, to.span.bytes)
        })
    }

    /// Copies a rectangle. Use views to choose where it starts on each side.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] for a pitch below the row length, [`Error::LengthMismatch`] if a side
    /// is too short, and [`Error::InvalidArgument`] if the ranges that the sides span overlap.
    pub fn copy_2d<T: Pod>(&self, to: &Buffer<T>, from: &Buffer<T>, rect: Rect) -> Result<()> {
        let to_extent = rect.extent(rect.to_pitch, to.len()).map_err(noted)?;
        let from_extent = rect.extent(rect.from_pitch, from.len()).map_err(noted)?;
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
            let to = target.value_of(&to.span)?;
            match target {
                // SAFETY: `to` has this length, and its value made this stream a user of it.
                Target::Driver(issuer) => unsafe { issuer.upload(to.address(&[]), bytes) },
                Target::Recorder(recorder) => {
                    let from = recorder.add_upload(bytes);
                    self.copy_values(Target::Recorder(recorder), to, from, bytes.len())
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
        let landing = Block::pinned(self.0.context(), bytes)?;
        let mark = self.on_host(action, |issuer| {
            let from = Value::memory(&buffer.span, &self.0)?;
            self.0.use_block(&landing)?;
            let to = Value::Memory(landing.clone(), 0);
            self.copy_values(Target::Driver(issuer), to, from, bytes)?;
            self.0.timeline.mark_now()
        })?;
        Ok(Ticket::new(landing, buffer.len(), mark))
    }

    fn copy_values(
        &self,
        target: Target<'_, '_>,
        to: Value,
        from: Value,
        bytes: usize,
    ) -> Result<()> {
        match target {
            Target::Driver(issuer) if bytes > KERNEL_COPY_BYTES => {
                // SAFETY: these are disjoint ranges of `bytes`, whose values made this stream a user.
                unsafe { issuer.copy(to.address(&[]), from.address(&[]), bytes) }
            }
            target => {
                let rows = Value::plain(bytemuck::bytes_of(&Rows::flat(bytes)));
                let args = [to, from, rows].into_iter().collect();
                self.submit(target, &self.0.builtins.copy, Builtins::dims(bytes), args)
            }
        }
    }
}
