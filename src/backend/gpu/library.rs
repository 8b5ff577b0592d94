//! Finds vendor libraries at run time and remembers where it looked.
//!
//! A library that loads is never unloaded, so its functions are `'static`.

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::loader;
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
    pub fn first(
        backend: Backend,
        candidates: Vec<PathBuf>,
        missing: Problem,
        accept: impl Fn(&Loaded) -> Result<T, Problem>,
    ) -> Self {
        let mut search = Self::settled(backend, Err(missing));
        for path in candidates {
            if let Some(outcome) = try_library(&path, &accept, &mut search.tried) {
                search.outcome = outcome;
            }
            if search.outcome.is_ok() {
                break;
            }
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

impl<T> Search<Vec<T>> {
    /// As [`first`](Search::first), but keeps all that `accept` takes, in order.
    pub fn all(
        backend: Backend,
        candidates: Vec<PathBuf>,
        mut problem: Problem,
        accept: impl Fn(&Loaded) -> Result<T, Problem>,
    ) -> Self {
        let (mut found, mut tried) = (Vec::new(), Vec::new());
        for path in candidates {
            match try_library(&path, &accept, &mut tried) {
                Some(Ok(library)) => found.push(library),
                Some(Err(refusal)) => problem = refusal,
                None => {}
            }
        }
        let outcome = (!found.is_empty()).then_some(found).ok_or(problem);
        Self {
            backend,
            tried,
            outcome,
        }
    }
}

/// What `accept` makes of the library at `path`, if that loads. Adds a line to `tried`.
fn try_library<T>(
    path: &Path,
    accept: impl Fn(&Loaded) -> Result<T, Problem>,
    tried: &mut Vec<(String, Option<String>)>,
) -> Option<Result<T, Problem>> {
    let outcome = Loaded::open(path).map(|library| accept(&library));
    let refusal = match &outcome {
        Ok(Ok(_)) => None,
        Ok(Err(Problem { cause, .. })) | Err(cause) => Some(cause.clone()),
    };
    tried.push((path.display().to_string(), refusal));
    outcome.ok()
}

/// A loaded library.
#[derive(Clone)]
pub(crate) struct Loaded(&'static Library);

impl Loaded {
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: the vendors' libraries have initialisers with no preconditions, and the caller
        // of `Backend::find_library` vouches for any other.
        match unsafe { Library::new(path) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(std::error::Error::source(&error)
                .map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    pub fn address(&self, symbol: &str) -> Option<*const c_void> {
        // SAFETY: the symbol is read as an untyped address and not called here.
        let found = unsafe { self.0.get::<*const c_void>(symbol) };
        found.ok().map(|address| *address)
    }
}

/// The file that defines `symbol`, with links followed.
pub(crate) fn file_of(lookup: Lookup<'_>, symbol: &str) -> Option<PathBuf> {
    loader::file_holding(lookup(symbol)?)?.canonicalize().ok()
}

/// Where a vendor's toolkit may be installed. Each place holds a `lib` or `lib64` folder.
pub(crate) struct Toolkit {
    /// The environment variables that name it.
    pub variables: &'static [&'static str],
    pub usual_root: &'static str,
    /// Where pip puts it, under `site-packages`.
    pub wheels: &'static [&'static str],
}

impl Toolkit {
    /// Each of `names` under the folders that the variables name, on the loader's own path, under
    /// the usual root, and then in the active Python environment.
    pub fn candidates(&self, names: &[&str]) -> Vec<PathBuf> {
        let under = |root: PathBuf| {
            let folders = ["lib", "lib64"].map(|folder| root.join(folder));
            let present = folders.into_iter().filter(|folder| folder.is_dir());
            present.flat_map(|folder| names.iter().map(move |name| folder.join(name)))
        };
        let wheels = site_packages()
            .flat_map(|packages| self.wheels.iter().map(move |wheel| packages.join(wheel)));
        folders_named_by(self.variables)
            .flat_map(under)
            .chain(names.iter().map(PathBuf::from))
            .chain(under(self.usual_root.into()))
            .chain(wheels.flat_map(under))
            .collect()
    }
}

fn folders_named_by(variables: &[&str]) -> impl Iterator<Item = PathBuf> {
    let values = variables.iter().filter_map(env::var_os);
    values.filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `lib/python3.N/site-packages` of the active Python environment.
fn site_packages() -> impl Iterator<Item = PathBuf> {
    folders_named_by(&["VIRTUAL_ENV", "CONDA_PREFIX"])
        .filter_map(|root| root.join("lib").read_dir().ok())
        .flat_map(|entries| entries.flatten())
        .map(|entry| entry.path().join("site-packages"))
        .filter(|folder| folder.is_dir())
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
