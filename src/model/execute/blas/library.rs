//! The few functions of cuBLAS and rocBLAS that the decoder calls, loaded at run time.

use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libloading::Library;

use super::Gemm;
use crate::model::quant::DType;
use crate::{Backend, DeviceInfo, Error, ForeignCall, Result};

type Raw = *mut c_void;
type Int = c_int;
/// Handle; two transpositions; m, n and k; alpha; A and B, each with its type and stride; beta; C
/// with the same; the type of the sums; the algorithm.
#[rustfmt::skip]
type CublasGemm = unsafe extern "C" fn(
    Raw, Int, Int, Int, Int, Int, &f32, Raw, Int, Int, Raw, Int, Int, &f32, Raw, Int, Int, Int, Int,
) -> Int;
/// The same, but with an output D after C, and at the end a solution's number and flags.
#[rustfmt::skip]
type RocblasGemm = unsafe extern "C" fn(
    Raw, Int, Int, Int, Int, Int, &f32, Raw, Int, Int, Raw, Int, Int, &f32, Raw, Int, Int,
    Raw, Int, Int, Int, Int, i32, u32,
) -> Int;

/// The name and the file of the library for a device, if one is installed.
pub(super) fn find(device: &DeviceInfo) -> Result<Option<(&'static str, PathBuf)>> {
    let (name, files, symbol) = match device.backend {
        Backend::Hip => (
            "rocBLAS",
            ["librocblas.so.5", "librocblas.so.4"],
            "rocblas_gemm_ex",
        ),
        _ => (
            "cuBLAS",
            ["libcublas.so.13", "libcublas.so.12"],
            "cublasGemmEx",
        ),
    };
    // SAFETY: these libraries' initialisers have no preconditions.
    let Some(file) = (unsafe { device.backend.find_library(&files, symbol) }) else {
        return Ok(None);
    };
    // rocBLAS would end the process at its first product.
    if device.backend == Backend::Hip {
        let folder = std::env::var_os("ROCBLAS_TENSILE_LIBPATH");
        let folder = folder.map_or_else(|| file.with_file_name("rocblas"), PathBuf::from);
        if !holds_kernels(&folder, &device.arch, 3) {
            let (folder, arch) = (folder.display(), &device.arch);
            return Err(Error::other(format!(
                "rocBLAS has no kernels for {arch} in {folder}"
            )));
        }
    }
    Ok(Some((name, file)))
}

/// What changes when the library in `file` is replaced, or is told to use other kernels.
pub(super) fn identity(file: &Path) -> String {
    let version = (file.metadata().ok()).map(|it| (it.len(), it.modified().ok()));
    let settings = ["ROCBLAS_TENSILE_LIBPATH", "ROCBLAS_USE_HIPBLASLT"].map(std::env::var_os);
    format!("{file:?} {version:?} {settings:?}")
}

/// What rocBLAS would allocate for itself, and what cuBLAS asks for on its largest cards.
pub(super) fn workspace_bytes(arch: &str) -> usize {
    match arch.starts_with("gfx94") || arch.starts_with("gfx95") {
        true => 128 << 20,
        false => 32 << 20,
    }
}

/// Whether a file within `depth` levels of `folder` is named for `arch`.
fn holds_kernels(folder: &Path, arch: &str, depth: usize) -> bool {
    let mut entries = folder.read_dir().into_iter().flatten().flatten();
    entries.any(|entry| {
        entry.file_name().to_string_lossy().contains(arch)
            || (depth > 1 && holds_kernels(&entry.path(), arch, depth - 1))
    })
}

enum Product {
    Cublas(CublasGemm),
    Rocblas(RocblasGemm),
}

pub(super) struct Handle {
    raw: Raw,
    workspace_bytes: usize,
    set_stream: unsafe extern "C" fn(Raw, Raw) -> Int,
    set_workspace: unsafe extern "C" fn(Raw, Raw, usize) -> Int,
    product: Product,
    destroy: unsafe extern "C" fn(Raw) -> Int,
}

// SAFETY: both libraries let any thread use a handle, one thread at a time.
unsafe impl Send for Handle {}

fn succeeded(action: &str, status: Int) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::other(format!(
            "{action} failed with BLAS status {status}"
        ))),
    }
}

/// # Safety
/// `F` is the function's type, and the library is never unloaded.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type.
    Ok(*unsafe { library.get::<F>(name) }.map_err(Error::other)?)
}

impl Handle {
    /// `file` is from [`find`]. The handle is for the current device.
    pub fn new(backend: Backend, file: &Path, workspace_bytes: usize) -> Result<Self> {
        let on_amd = backend == Backend::Hip;
        let name = |amd, nvidia| if on_amd { amd } else { nvidia };
        // SAFETY: `find` has loaded this library for good, and each type is the one in its header.
        unsafe {
            let library = &Library::new(file).map_err(Error::other)?;
            let create: unsafe extern "C" fn(&mut Raw) -> Int =
                function(library, name("rocblas_create_handle", "cublasCreate_v2"))?;
            let allow_atomics: unsafe extern "C" fn(Raw, Int) -> Int = function(
                library,
                name("rocblas_set_atomics_mode", "cublasSetAtomicsMode"),
            )?;
            let set_stream = function(library, name("rocblas_set_stream", "cublasSetStream_v2"))?;
            let set_workspace = function(
                library,
                name("rocblas_set_workspace", "cublasSetWorkspace_v2"),
            )?;
            let destroy = function(library, name("rocblas_destroy_handle", "cublasDestroy_v2"))?;
            let product = match on_amd {
                true => Product::Rocblas(function(library, "rocblas_gemm_ex")?),
                false => Product::Cublas(function(library, "cublasGemmEx")?),
            };
            let mut raw = null_mut();
            succeeded("creating a handle", create(&mut raw))?;
            let handle = Self {
                raw,
                workspace_bytes,
                set_stream,
                set_workspace,
                product,
                destroy,
            };
            // Atomic sums would change bits from one run to the next.
            succeeded("turning atomics off", allow_atomics(raw, 0)).map(|()| handle)
        }
    }

    /// # Safety
    /// The call declares the weights, the input, the output and a workspace, each large enough.
    pub unsafe fn queue(
        &mut self,
        call: &ForeignCall,
        gemm: Gemm,
        input_type: DType,
    ) -> Result<()> {
        let [w, x, y, workspace] = [0, 1, 2, 3].map(|index| call.addresses()[index]);
        // BLAS reads by columns, so it sees each of these matrices transposed.
        let [m, n, k] = [gemm.outputs, gemm.rows, gemm.columns].map(|size| size as Int);
        // Each library numbers bf16, f16 and f32 in its own way.
        let types =
            |numbers: [Int; 3]| [input_type, gemm.output_type].map(|it| numbers[it as usize]);
        // SAFETY: the handle and the stream are live, and the caller vouches for the buffers. The
        // workspace is set second, as a new stream resets it in cuBLAS.
        unsafe {
            succeeded(
                "setting the stream",
                (self.set_stream)(self.raw, call.stream()),
            )?;
            let status = (self.set_workspace)(self.raw, workspace, self.workspace_bytes);
            succeeded("setting the workspace", status)?;
            #[rustfmt::skip]
            let status = match self.product {
                Product::Cublas(run) => {
                    let ([from, to], [flip, keep], in_f32) = (types([14, 2, 0]), [1, 0], 68);
                    run(self.raw, flip, keep, m, n, k, &1.0, w, from, k, x, from, k, &0.0, y, to, m, in_f32, -1)
                }
                Product::Rocblas(run) => {
                    let ([from, to], [flip, keep], in_f32) = (types([168, 150, 151]), [112, 111], 151);
                    run(self.raw, flip, keep, m, n, k, &1.0, w, from, k, x, from, k, &0.0, y, to, m, y, to, m, in_f32, 0, 0, 0)
                }
            };
            succeeded("a product", status)
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the engine drops a foreign call only once its graphs and its work have ended.
        unsafe { (self.destroy)(self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workspace_is_as_large_as_the_librarys_own() {
        let archs = ["gfx90a", "gfx942", "gfx950", "gfx1100", "sm_90"];
        assert_eq!(
            archs.map(|it| workspace_bytes(it) >> 20),
            [32, 128, 128, 32, 32]
        );
    }

    #[test]
    fn rocblas_kernels_are_found_by_architecture() {
        let root = tempfile::tempdir().unwrap();
        let library = root.path().join("5/library");
        std::fs::create_dir_all(&library).unwrap();
        std::fs::write(library.join("TensileLibrary_lazy_gfx942.dat"), "").unwrap();
        assert!(holds_kernels(root.path(), "gfx942", 3));
        assert!(!holds_kernels(root.path(), "gfx1100", 3));
        assert!(!holds_kernels(&root.path().join("absent"), "gfx942", 3));
    }
}
