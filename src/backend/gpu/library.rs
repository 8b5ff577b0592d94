//! Finds vendor libraries at run time and remembers where it looked.
//!
//! A library that loads is never unloaded, so its functions are `'static`.

use std::env;
use std::ffi::c_void;
use std::path::PathBuf;

use libloading::Library;

use crate::{Backend, Result};

/// Why a library cannot be used.
#[derive(Clone, Debug)]
pub(crate) struct Problem {
    pub cause: String,
    pub cure: &'static str,
}

/// The outcome of a search, kept for the life of the process.
pub(crate) struct Search<T> {
    backend: Backend,
    pub tried: Vec<(String, Option<String>)>,
    outcome: Result<T, Problem>,
}

impl<T> Search<T> {
    /// Offers each candidate that loads to `accept`, and keeps the first that it takes.
    pub fn new(
        backend: Backend,
        candidates: Vec<PathBuf>,
        missing: Problem,
        accept: impl Fn(&Loaded) -> Result<T, Problem>,
    ) -> Self {
        let mut search = Self::settled(backend, Err(missing));
        for path in candidates {
            let name = path.display().to_string();
            let refusal = match Loaded::open(path).map(|library| accept(&library)) {
                Ok(Ok(found)) => {
                    search.outcome = Ok(found);
                    search.tried.push((name, None));
                    break;
                }
                Ok(Err(problem)) => {
                    search.outcome = Err(problem.clone());
                    problem.cause
                }
                Err(reason) => reason,
            };
            search.tried.push((name, Some(refusal)));
        }
        search
    }

    /// A search that had nowhere to look.
    pub fn settled(backend: Backend, outcome: Result<T, Problem>) -> Self {
        Self {
            backend,
            tried: Vec::new(),
            outcome,
        }
    }

    pub fn get(&self) -> Result<&T> {
        self.outcome
            .as_ref()
            .map_err(|problem| self.backend.unavailable(&problem.cause, problem.cure))
    }
}

/// A loaded library.
#[derive(Clone)]
pub(crate) struct Loaded {
    library: &'static Library,
    #[cfg_attr(
        feature = "link-hip",
        expect(dead_code, reason = "a linked runtime is not searched for")
    )]
    pub path: PathBuf,
}

impl Loaded {
    pub fn open(path: PathBuf) -> Result<Self, String> {
        // SAFETY: only the vendors' runtime libraries are named here, and their initialisers
        // have no preconditions.
        match unsafe { Library::new(&path) } {
            Ok(library) => Ok(Self {
                library: Box::leak(Box::new(library)),
                path,
            }),
            Err(error) => Err(std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    pub fn address(&self, symbol: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is read as an untyped address and not called here.
        let found = unsafe { self.library.get::<*const c_void>(symbol) };
        found.ok().map(|address| *address)
    }
}

/// Every file name under the folders that `variables` name, then on the loader's own path, then
/// under `usual_root`.
pub(crate) fn candidates(names: &[&str], variables: &[&str], usual_root: &str) -> Vec<PathBuf> {
    let under = |root: PathBuf| {
        let folders = ["lib", "lib64"].map(|folder| root.join(folder));
        let present = folders.into_iter().filter(|folder| folder.is_dir());
        present.flat_map(|folder| names.iter().map(move |name| folder.join(name)))
    };
    let roots = variables.iter().filter_map(env::var_os);
    roots
        .filter(|root| !root.is_empty())
        .flat_map(|root| under(root.into()))
        .chain(names.iter().map(PathBuf::from))
        .chain(under(usual_root.into()))
        .collect()
}

/// Finds a function's address by name.
pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<*const c_void>;

/// A C function and its name, for error messages.
#[derive(Clone, Copy)]
pub(crate) struct Call<F> {
    pub name: &'static str,
    pub function: F,
}

impl<F: Copy> Call<F> {
    /// # Safety
    /// `F` is the function pointer type of the symbol `name`.
    pub unsafe fn find(lookup: Lookup<'_>, name: &'static str) -> Result<Self, Problem> {
        let address = lookup(name).ok_or_else(|| Problem {
            cause: format!("its library is too old to have `{name}`"),
            cure: "install ROCm 6.3 or later, or an NVIDIA driver and NVRTC for CUDA 12.4 or later",
        })?;
        // SAFETY: the caller vouches that `F` points to this function.
        let function = unsafe { std::mem::transmute_copy(&address) };
        Ok(Self { name, function })
    }
}

/// Declares a struct of C functions, each with one symbol name for every vendor that it serves.
/// All are resolved at load, so a missing one is reported at once.
macro_rules! function_table {
    ($(#[$doc:meta])* $table:ident {
        $($field:ident: [$($symbol:ident),+] ($($arg:ty),*) -> $output:ty;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub(crate) struct $table {
            $(pub $field: $crate::backend::gpu::library::Call<
                unsafe extern "C" fn($($arg),*) -> $output,
            >,)*
        }

        impl $table {
            /// Resolves the names in position `column` of each row.
            pub fn load(
                lookup: $crate::backend::gpu::library::Lookup<'_>,
                column: usize,
            ) -> Result<Self, $crate::backend::gpu::library::Problem> {
                Ok(Self {$(
                    // SAFETY: each row states the signature that the vendor's header gives.
                    $field: unsafe {
                        $crate::backend::gpu::library::Call::find(
                            lookup,
                            [$(stringify!($symbol)),+][column],
                        )
                    }?,
                )*})
            }
        }
    };
}
pub(crate) use function_table;
