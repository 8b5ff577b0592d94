//! Declares a kernel's parameters once, for its source, its launches, its twin and its tests.

use smallvec::SmallVec;

use crate::cpu::Call;

/// Values for a kernel's parameters.
pub(crate) trait Arguments<T> {
    /// In the order of the parameters.
    fn into_list(self) -> SmallVec<[T; 16]>;
}

/// A kernel with two groups of parameters.
impl<T, A: Arguments<T>, B: Arguments<T>> Arguments<T> for (A, B) {
    fn into_list(self) -> SmallVec<[T; 16]> {
        let mut list = self.0.into_list();
        list.extend(self.1.into_list());
        list
    }
}

/// One group of a kernel's parameters, as its source needs them.
#[derive(Clone, Copy)]
pub(super) struct Parameters(pub &'static [(&'static str, &'static str)]);

impl Parameters {
    /// `const float* bias, u32 splits`
    pub fn declared(self) -> String {
        let each = self.0.iter().map(|(name, kind)| format!("{kind} {name}"));
        Vec::from_iter(each).join(", ")
    }

    /// `bias, splits`
    pub fn names(self) -> String {
        Vec::from_iter(self.0.iter().map(|(name, _)| *name)).join(", ")
    }
}

/// The `len` floats of a twin's argument at `position`, unless that is null.
///
/// # Safety
/// As for [`Call::slice`], if it is not null.
pub(super) unsafe fn optional(call: &Call, position: usize, len: usize) -> Option<&[f32]> {
    // SAFETY: the caller vouches for the buffer.
    (!call.pointer::<f32>(position).is_null()).then(|| unsafe { call.slice(position, len) })
}

/// Takes each parameter's name and C type, and makes:
///
/// - `Named<T>`, a struct with a `T` for each, for a launch;
/// - `AT`, their positions, for the twin;
/// - `PARAMETERS`, for the source.
///
/// `[after GROUP]` makes them follow another group.
macro_rules! arguments {
    ($([after $earlier:path])? $($(#[$doc:meta])* $name:ident: $kind:literal,)+) => {
        pub(crate) struct Named<T> {
            $($(#[$doc])* pub $name: T,)+
        }

        pub(in crate::model::kernels) const PARAMETERS: $crate::model::kernels::arguments::Parameters =
            $crate::model::kernels::arguments::Parameters(&[$((stringify!($name), $kind)),+]);

        pub(in crate::model::kernels) const AT: Named<usize> = {
            let mut count = 0 $(+ $earlier.0.len())?;
            Named {
                $($name: {
                    count += 1;
                    count - 1
                },)+
            }
        };

        impl<T> $crate::model::kernels::Arguments<T> for Named<T> {
            fn into_list(self) -> smallvec::SmallVec<[T; 16]> {
                smallvec::smallvec![$(self.$name),+]
            }
        }
    };
}
pub(super) use arguments;
