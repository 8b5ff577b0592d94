//! What can be passed to a kernel.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use bytemuck::{NoUninit, Pod};

use crate::memory::Span;
use crate::param::{ParamSlot, PatchedCell};
use crate::{Buffer, Param, ParamArray, Patched};

/// A kernel argument.
///
/// | Type | The kernel sees | At a replay |
/// |---|---|---|
/// | an integer, a float, a `bool`, a raw pointer, [`ByValue`] | that value | frozen |
/// | [`Buffer`], [`PinnedBuffer`](crate::PinnedBuffer) | a pointer | pinned by the graph |
/// | `Option<Buffer>`, `Option<&Buffer>` | a pointer, null for `None` | pinned by the graph |
/// | [`Param`], [`ParamArray`] | a pointer to constant data | as last set |
/// | [`Patched`] | a value or a pointer | as last set |
/// | an array of arguments, or your own type | a struct, by value | as for each field |
///
/// ```
/// use hipgraph::{Arg, ArgView, Buffer};
///
/// /// The kernel takes `struct Slice { float* data; unsigned len; }`.
/// struct Slice(Buffer<f32>);
///
/// impl Arg for Slice {
///     fn source(&self) -> ArgView<'_> {
///         ArgView::fields([self.0.source(), ArgView::value(self.0.len() as u32)])
///     }
/// }
/// ```
pub trait Arg {
    /// Describes the argument, by [`ArgView`]'s functions or as the `source` of another argument.
    ///
    /// A launch calls this, perhaps more than once, while it holds its stream. So it must not use a
    /// stream, an engine or a device.
    fn source(&self) -> ArgView<'_>;
}

/// Passes a struct or an array to a kernel by value.
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T: Pod>(pub T);

/// What an [`Arg`] is made of.
pub struct ArgView<'a>(pub(crate) ArgKind<'a>, Layout);

pub(crate) enum ArgKind<'a> {
    Plain(&'a [u8]),
    Pointer(usize),
    Span(&'a Span),
    Param(&'a ParamSlot),
    Patched(&'a Arc<PatchedCell>),
    Struct(Box<Struct<'a>>),
}

/// An argument that is put together from others.
#[derive(Default)]
pub(crate) struct Struct<'a> {
    /// With zeros for padding and for `fields`.
    pub bytes: Vec<u8>,
    /// The buffers and parameters in it, each with its offset. None is a struct.
    pub fields: Vec<(usize, ArgKind<'a>)>,
}

impl<'a> ArgView<'a> {
    /// A copy of plain data, such as a `#[repr(C)]` struct or a number worked out on the spot.
    pub fn value<T: Pod>(value: T) -> Self {
        let (bytes, fields) = (bytemuck::bytes_of(&value).to_vec(), Vec::new());
        Self::of::<T>(ArgKind::Struct(Box::new(Struct { bytes, fields })))
    }

    /// A struct with these fields, in this order and padded as C pads them. A buffer or a parameter
    /// among them is pinned, ordered and patched as if it were an argument by itself.
    pub fn fields(fields: impl IntoIterator<Item = Self>) -> Self {
        let (mut whole, mut layout) = (Box::<Struct<'a>>::default(), Layout::new::<()>());
        for Self(kind, field) in fields {
            let offset;
            (layout, offset) = layout.extend(field).expect("its bytes are in memory");
            whole.bytes.resize(offset, 0);
            match kind {
                ArgKind::Plain(bytes) => whole.bytes.extend(bytes),
                ArgKind::Pointer(address) => whole.bytes.extend(address.to_ne_bytes()),
                ArgKind::Struct(inner) => {
                    whole.bytes.extend(inner.bytes);
                    let fields = inner.fields.into_iter();
                    whole
                        .fields
                        .extend(fields.map(|(at, it)| (offset + at, it)));
                }
                kind => whole.fields.push((offset, kind)),
            }
        }
        let layout = layout.pad_to_align();
        whole.bytes.resize(layout.size(), 0);
        Self(ArgKind::Struct(whole), layout)
    }

    /// An argument that the kernel sees with the size and alignment of `T`.
    #[inline]
    fn of<T>(kind: ArgKind<'a>) -> Self {
        Self(kind, Layout::new::<T>())
    }

    #[inline]
    fn plain<T: NoUninit>(value: &'a T) -> Self {
        Self::of::<T>(ArgKind::Plain(bytemuck::bytes_of(value)))
    }

    #[inline]
    fn pointer(kind: ArgKind<'a>) -> Self {
        Self::of::<usize>(kind)
    }
}

impl fmt::Debug for ArgView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArgView({} bytes)", self.1.size())
    }
}

macro_rules! plain_args {
    ($($number:ty),*) => {$(
        impl Arg for $number {
            fn source(&self) -> ArgView<'_> {
                ArgView::plain(self)
            }
        }
    )*};
}
plain_args!(
    u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, f32, f64, bool
);

impl<T> Arg for *const T {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Pointer(*self as usize))
    }
}

impl<T> Arg for *mut T {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Pointer(*self as usize))
    }
}

impl<T: Pod> Arg for ByValue<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView::plain(&self.0)
    }
}

impl<T: Pod> Arg for Buffer<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Span(&self.span))
    }
}

impl<T: Pod> Arg for Option<Buffer<T>> {
    fn source(&self) -> ArgView<'_> {
        self.as_ref()
            .map_or(ArgView::pointer(ArgKind::Pointer(0)), Buffer::source)
    }
}

impl<T: Pod> Arg for Option<&Buffer<T>> {
    fn source(&self) -> ArgView<'_> {
        self.map_or(ArgView::pointer(ArgKind::Pointer(0)), Buffer::source)
    }
}

impl<A: Arg + ?Sized> Arg for &A {
    fn source(&self) -> ArgView<'_> {
        (**self).source()
    }
}

impl<A: Arg, const N: usize> Arg for [A; N] {
    fn source(&self) -> ArgView<'_> {
        ArgView::fields(self.iter().map(A::source))
    }
}

impl<T: Pod> Arg for Param<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Param(&self.slot))
    }
}

impl<T: Pod> ParamArray<T> {
    /// How many elements were last set, for a kernel to take as a `const unsigned*`. A kernel
    /// sees the count and the elements of the same [`set`](Self::set), whatever thread calls that.
    pub fn live_count(&self) -> &impl Arg {
        &self.live
    }
}

impl<T: Pod> Arg for ParamArray<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Param(&self.slot))
    }
}

impl<T: Pod> Arg for Patched<T> {
    fn source(&self) -> ArgView<'_> {
        ArgView::of::<T>(ArgKind::Patched(&self.cell))
    }
}

impl<T: Pod> Arg for Patched<Buffer<T>> {
    fn source(&self) -> ArgView<'_> {
        ArgView::pointer(ArgKind::Patched(&self.cell))
    }
}
