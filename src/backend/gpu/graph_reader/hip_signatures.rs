//! The signatures of the kernels that a process has loaded, which HIP has no call for before 7.11.
//!
//! ROCr, the runtime under HIP, lists every loaded code object and keeps a copy of it on the host.
//! Its first segment holds the ELF headers and the metadata. The file that it was loaded from may
//! have been freed.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::LazyLock;

use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};

use crate::backend::gpu::library::{Loaded, function_table};
use crate::backend::gpu::rocr_pages::ROCR;
use crate::backend::gpu::{UNLOADING, metadata};

/// `HSA_EXTENSION_AMD_LOADER`.
const LOADER_EXTENSION: u16 = 0x201;
const INFO_LOAD_BASE: c_int = 9;
const INFO_LOAD_SIZE: c_int = 10;

pub(super) struct Signature {
    pub argument_bytes: Vec<usize>,
    pub max_threads: u64,
    pub registers: u64,
}

/// An executable or a loaded code object.
type Handle = u64;
type ExecutableVisitor = unsafe extern "C" fn(Handle, *mut Listing) -> c_int;
type CodeVisitor = unsafe extern "C" fn(Handle, Handle, *mut Listing) -> c_int;

/// `hsa_ven_amd_loader_1_03_pfn_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Loader {
    host_address: unsafe extern "C" fn(usize, *mut *const u8) -> c_int,
    unused: [usize; 2],
    each_code_object: unsafe extern "C" fn(Handle, CodeVisitor, *mut Listing) -> c_int,
    code_object_info: unsafe extern "C" fn(Handle, c_int, *mut usize) -> c_int,
    also_unused: usize,
    each_executable: unsafe extern "C" fn(ExecutableVisitor, *mut Listing) -> c_int,
}

function_table! {
    Rocr {
        extension: [hsa_system_get_major_extension_table] (u16, u16, usize, *mut c_void) -> c_int;
    }
}

static LOADER: LazyLock<Option<Loader>> = LazyLock::new(|| {
    let library = Loaded::open(Path::new(ROCR)).ok()?;
    let extension = Rocr::load(&|name| library.address(name), 0).ok()?.extension;
    let mut table = [0_usize; size_of::<Loader>() / size_of::<usize>()];
    let (size, to) = (size_of::<Loader>(), table.as_mut_ptr().cast());
    // SAFETY: the call writes at most `size` bytes.
    let status = unsafe { (extension.function)(LOADER_EXTENSION, 1, size, to) };
    // SAFETY: the table has the layout of `Loader`, and none of its functions is null.
    (status == 0 && !table.contains(&0)).then(|| unsafe { std::mem::transmute(table) })
});

/// The device address and size of each code object found so far.
#[repr(C)]
struct Listing {
    loader: Loader,
    images: Vec<(usize, usize)>,
}

unsafe extern "C" fn visit_executable(executable: Handle, listing: *mut Listing) -> c_int {
    // SAFETY: ROCr passes a live executable, and the pointer that `loaded_kernels` gave it.
    unsafe { ((*listing).loader.each_code_object)(executable, visit_code, listing) }
}

unsafe extern "C" fn visit_code(_: Handle, code: Handle, listing: *mut Listing) -> c_int {
    let (mut base, mut size) = (0, 0);
    // SAFETY: as in `visit_executable`. Each call writes 64 bits.
    unsafe {
        let info = (*listing).loader.code_object_info;
        if info(code, INFO_LOAD_BASE, &mut base) == 0 && info(code, INFO_LOAD_SIZE, &mut size) == 0
        {
            (*listing).images.push((base, size));
        }
    }
    0
}

/// By name. It is empty if ROCr cannot be asked.
pub(super) fn loaded_kernels() -> HashMap<String, Vec<Signature>> {
    let mut signatures: HashMap<String, Vec<Signature>> = HashMap::new();
    let Some(loader) = *LOADER else {
        return signatures;
    };
    let _no_unloading = UNLOADING.lock();
    let images = Vec::new();
    let mut listing = Listing { loader, images };
    // SAFETY: the visitors get the pointer back only during the call.
    unsafe { (loader.each_executable)(visit_executable, &mut listing) };
    for (base, size) in listing.images {
        let mut copy = std::ptr::null();
        // SAFETY: the call accepts any address, and writes one pointer.
        if unsafe { (loader.host_address)(base, &mut copy) } != 0 || copy.is_null() {
            continue;
        }
        // SAFETY: the copy has this size and lasts until its module is unloaded. The lock keeps the
        // engine from doing that, and the caller of a framework's step vouches for the rest.
        let image = unsafe { std::slice::from_raw_parts(copy, size) };
        for kernel in kernels_in(image).unwrap_or_default() {
            if let Some(name) = kernel[".name"].as_str()
                && let Some(argument_bytes) = metadata::argument_bytes(&kernel)
            {
                signatures.entry(name.into()).or_default().push(Signature {
                    argument_bytes,
                    max_threads: kernel[".max_flat_workgroup_size"].as_u64().unwrap_or(0),
                    registers: kernel[".vgpr_count"].as_u64().unwrap_or(0),
                });
            }
        }
    }
    signatures
}

fn kernels_in(image: &[u8]) -> Result<Vec<rmpv::Value>, Box<dyn std::error::Error>> {
    let mut kernels = Vec::new();
    let header = FileHeader64::<LittleEndian>::parse(image)?;
    for segment in header.program_headers(LittleEndian, image)? {
        if let Some(notes) = segment.notes(LittleEndian, image)? {
            kernels.extend(metadata::kernels(notes)?);
        }
    }
    Ok(kernels)
}
