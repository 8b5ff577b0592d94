//! The fast path of `run`: a step is recorded over a copy of its graph's launches.
//!
//! A launch that repeats the one in its place is only stepped over. It takes no share of its kernel
//! or buffers, and needs no check and no later comparison. An echo names nothing that its graph does
//! not, so it pins nothing more, and losing one only costs time.

use std::sync::Arc;

use super::argument::Kind;
use super::recording::Values;
use super::{Action, Arg, Op, Recording, Stream, Value};
use crate::backend::Dims;
use crate::memory::{LocalId, Span};
use crate::{Kernel, Result};

/// In each place, the launch that a graph has there, or a blank that repeats nothing.
#[derive(Default)]
pub(crate) struct Echo(Vec<Op>);

impl Recording {
    /// Starts a step over the echo of `original`.
    pub fn follow(&mut self, original: &Self, echo: Echo) {
        self.ops = echo.0;
        self.follows = original.id;
    }

    /// The operations that may differ from those of `other`, in order.
    pub fn suspects(&self, other: &Self) -> impl Iterator<Item = usize> {
        let (listed, all) = match self.follows == other.id {
            true => (&self.written[..], 0),
            false => (&[][..], self.ops.len()),
        };
        listed.iter().copied().chain(0..all)
    }

    /// Gives up the operations, as the echo of a graph that has the same launches but for `edited`.
    pub fn take_echo(&mut self, edited: &[usize]) -> Echo {
        let blank = || Op {
            action: Action::Break(None),
            args: Values::new(),
        };
        for &index in &self.written {
            if !matches!(self.ops[index].action, Action::Launch(..)) {
                self.ops[index] = blank();
            }
        }
        edited.iter().for_each(|index| self.ops[*index] = blank());
        Echo(std::mem::take(&mut self.ops))
    }
}

impl Stream {
    /// Records a launch if the echo has it next. If not, it has done only what recording would.
    #[inline(always)]
    pub(super) fn repeat(
        &self,
        recording: &mut Recording,
        (kernel, dims): (&Kernel, Dims),
        args: &[&dyn Arg],
    ) -> Result<bool> {
        let now = recording.len;
        let Some(op) = recording.ops.get(now) else {
            return Ok(false);
        };
        let Action::Launch(known, known_dims) = &op.action else {
            return Ok(false);
        };
        if !Arc::ptr_eq(&known.0, &kernel.0) || *known_dims != dims || op.args.len() != args.len() {
            return Ok(false);
        }
        for (value, arg) in op.args.iter().zip(args) {
            let same = match (value, arg.source().0) {
                (Value::Plain(known), Kind::Plain(bytes)) => same_bytes(known, bytes),
                (Value::Plain(known), Kind::Pointer(address)) => **known == address.to_ne_bytes(),
                (Value::Local(index, offset), Kind::Span(span)) => {
                    let is_it = |it: LocalId| (it.recording, it.index) == (recording.id, *index);
                    let same = span.offset == *offset
                        && span.handle.block().is_none()
                        && span.handle.local.is_some_and(is_it);
                    if same {
                        recording.locals[*index].touch(now);
                    }
                    same
                }
                (_, Kind::Span(span)) => self.repeats_memory(value, span)?,
                (_, Kind::Param(slot)) => self.repeats_memory(value, slot.span_for(self)?)?,
                _ => false,
            };
            if !same {
                return Ok(false);
            }
        }
        recording.len += 1;
        Ok(true)
    }

    /// The output of another step never repeats, because the recording must hold it.
    #[inline(always)]
    fn repeats_memory(&self, value: &Value, span: &Span) -> Result<bool> {
        match (value, span.handle.block()) {
            (Value::Memory(known, offset), Some(block))
                if Arc::ptr_eq(known, block) && *offset == span.offset && block.lease() == 0 =>
            {
                block.users.add(self.timeline()).map(|()| true)
            }
            _ => Ok(false),
        }
    }
}

/// The common size is compared without a call to `memcmp`.
#[inline(always)]
fn same_bytes(a: &[u8], b: &[u8]) -> bool {
    match (<[u8; 4]>::try_from(a), <[u8; 4]>::try_from(b)) {
        (Ok(a), Ok(b)) => a == b,
        _ => a == b,
    }
}
