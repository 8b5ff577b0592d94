//! What can be passed to a kernel, and how each kind becomes a recorded [`Value`].

use std::sync::Arc;

use bytemuck::Pod;

use super::recording::Values;
use super::{Recording, Stream, Value, param, patched};
use crate::memory::{Block, Span};
use crate::{Buffer, Error, Result};

/// A kernel argument.
///
/// | Type | The kernel sees | At a replay |
/// |---|---|---|
/// | an integer, a float, a raw pointer, [`ByValue`] | that value | frozen |
/// | [`Buffer`], [`PinnedBuffer`](crate::PinnedBuffer) | a pointer | pinned by the graph |
/// | [`Param`](crate::Param), [`ParamArray`](crate::ParamArray) | a pointer to constant data | as last set |
/// | [`Patched`](crate::Patched) | a value or a pointer | as last set |
pub trait Arg {
    /// Only this crate can name the result, which keeps the trait closed.
    #[doc(hidden)]
    fn source(&self) -> Source<'_>;
}

/// Passes a struct or an array to a kernel by value.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T: Pod>(pub T);

/// What an [`Arg`] is made of.
pub struct Source<'a>(pub(super) Kind<'a>);

pub(super) enum Kind<'a> {
    Plain(&'a [u8]),
    Pointer(usize),
    Span(&'a Span),
    Param(&'a param::Slot),
    Patched(&'a Arc<patched::Cell>),
}

macro_rules! plain_args {
    ($($number:ty),*) => {$(
        impl Arg for $number {
            fn source(&self) -> Source<'_> {
                Source(Kind::Plain(bytemuck::bytes_of(self)))
            }
        }
    )*};
}
plain_args!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);

impl<T> Arg for *const T {
    fn source(&self) -> Source<'_> {
        Source(Kind::Pointer(*self as usize))
    }
}

impl<T> Arg for *mut T {
    fn source(&self) -> Source<'_> {
        Source(Kind::Pointer(*self as usize))
    }
}

impl<T: Pod> Arg for ByValue<T> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Plain(bytemuck::bytes_of(&self.0)))
    }
}

impl<T: Pod> Arg for Buffer<T> {
    fn source(&self) -> Source<'_> {
        Source(Kind::Span(&self.span))
    }
}

impl<A: Arg + ?Sized> Arg for &A {
    fn source(&self) -> Source<'_> {
        (**self).source()
    }
}

impl Stream {
    /// Appends the values of the next operation's arguments to `values`, which starts empty.
    #[inline(always)]
    pub(super) fn resolve_all(
        &self,
        args: &[&dyn Arg],
        mut recording: Option<&mut Recording>,
        values: &mut Values,
    ) -> Result<()> {
        for (position, arg) in args.iter().enumerate() {
            let recording = recording.as_deref_mut();
            match arg.source().0 {
                Kind::Plain(bytes) => values.push(Value::plain(bytes)),
                Kind::Pointer(address) => values.push(Value::plain(&address.to_ne_bytes())),
                Kind::Span(span) => values.push(self.resolve_span(span, recording)?),
                Kind::Param(slot) => values.push(self.resolve_span(slot.span_for(self)?, None)?),
                Kind::Patched(cell) => {
                    values.push(cell.bind(recording, Some(position)).into_value(self)?);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn resolve_span(
        &self,
        span: &Span,
        mut recording: Option<&mut Recording>,
    ) -> Result<Value> {
        if let Some(block) = span.handle.block() {
            if let Some(recording) = &mut recording {
                recording.hold_if_output(&span.handle);
            }
            self.adopt(block, recording)?;
            return Ok(Value::Memory(block.clone(), span.offset));
        }
        match (span.handle.local, recording) {
            (Some(local), Some(recording)) if local.recording == recording.id => {
                recording.locals[local.index].touch(recording.len);
                Ok(Value::Local(local.index, span.offset))
            }
            _ => Err(Error::Unplaced),
        }
    }

    /// Makes this stream a user of `block`.
    #[inline(always)]
    pub(super) fn adopt(
        &self,
        block: &Arc<Block>,
        recording: Option<&mut Recording>,
    ) -> Result<()> {
        if !Arc::ptr_eq(&block.context, self.context()) {
            return Err(Error::invalid(
                "this buffer belongs to another `Device`; clone one device and make everything from it",
            ));
        }
        if let (Some(recording), lease @ 1..) = (recording, block.lease()) {
            recording.leased.push((block.clone(), lease));
        }
        block.users.add(&self.0.timeline)
    }
}
