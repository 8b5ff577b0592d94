//! Declares a kernel's parameters once, for its source, its launches, its twin and its tests.

use smallvec::SmallVec;

/// Values for a kernel's parameters.
pub(in crate::model) trait Arguments<T> {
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

/// Takes each parameter's name and C type, and makes:
///
/// - `Named<T>`, a struct with a `T` for each, and `Args`, which is that struct for a launch;
/// - `AT`, their positions, for the twin;
/// - `PARAMETERS`, for the source.
///
/// `[after GROUP]` makes them follow another group.
macro_rules! arguments {
    ($([after $earlier:path])? $($(#[$doc:meta])* $name:ident: $kind:literal,)+) => {
        pub(in crate::model) struct Named<T> {
            $($(#[$doc])* pub $name: T,)+
        }

        pub(in crate::model) type Args<'a> = Named<&'a dyn $crate::Arg>;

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
