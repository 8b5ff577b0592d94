//! What can be passed to a kernel.

use std::sync::Arc;

use bytemuck::Pod;

use crate::memory::Span;
use crate::param::{ParamSlot, PatchedCell};
use crate::{Buffer, Param, ParamArray, Patched};

/// A kernel argument.
///
/// | Type | The kernel sees | At a replay |
/// |---|---|---|
/// | an integer, a float, a raw pointer, [`ByValue`] | that value | frozen |
/// | [`Buffer`], [`PinnedBuffer`](crate::PinnedBuffer) | a pointer | pinned by the graph |
/// | [`Param`], [`ParamArray`] | a pointer to constant data | as last set |
/// | [`Patched`] | a value or a pointer | as last set |
pub trait Arg {
    /// Only this crate can name the result, which keeps the trait closed.
    #[doc(hidden)]
    fn source(&self) -> ArgView<'_>;
}

/// Passes a struct or an array to a kernel by value.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T: Pod>(pub T);

/// What an [`Arg`] is made of.
pub struct ArgView<'a>(pub(crate) ArgKind<'a>);

pub(crate) enum ArgKind<'a> {
    Plain(&'a [u8]),
    Pointer(usize),
    Span(&'a Span),
    Param(&'a ParamSlot),
    Patched(&'a Arc<PatchedCell>),
}

macro_rules! plain_args {
    ($($number:ty),*) => {$(
        impl Arg for $number {
            fn source(&self) -> ArgView<'_> {
                ArgView(ArgKind::Plain(bytemuck::bytes_of(self)))
            }
        }
    )*};
}
plain_args!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64);

impl<T> Arg for *const T {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Pointer(*self as usize))
    }
}

impl<T> Arg for *mut T {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Pointer(*self as usize))
    }
}

impl<T: Pod> Arg for ByValue<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Plain(bytemuck::bytes_of(&self.0)))
    }
}

impl<T: Pod> Arg for Buffer<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Span(&self.span))
    }
}

impl<A: Arg + ?Sized> Arg for &A {
    fn source(&self) -> ArgView<'_> {
        (**self).source()
    }
}

impl<T: Pod> Arg for Param<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Param(&self.slot))
    }
}

impl<T: Pod> Arg for ParamArray<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Param(&self.slot))
    }
}

impl<T: Pod> Arg for Patched<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Patched(&self.cell))
    }
}

impl<T: Pod> Arg for Patched<Buffer<T>> {
    fn source(&self) -> ArgView<'_> {
        ArgView(ArgKind::Patched(&self.cell))
    }
}
