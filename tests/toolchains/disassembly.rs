//! Reads AMD's machine code with comgr, the library under hiprtc. So it knows every architecture that
//! the compiler does, and needs no other tool.

use std::ffi::{CStr, CString, c_char, c_int};

use hipgraph::CodeObject;
use libloading::Library;
use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};

pub struct Instruction {
    pub address: u64,
    /// Such as `s_waitcnt vmcnt(0)`.
    pub text: String,
}

/// What comgr hands to the callbacks.
struct Listing<'a> {
    code: &'a [u8],
    address: u64,
    instructions: Vec<Instruction>,
}

type Read = unsafe extern "C" fn(u64, *mut u8, u64, &mut Listing) -> u64;
type Print = unsafe extern "C" fn(*const c_char, &mut Listing);
type Annotate = extern "C" fn(u64, &mut Listing);
type Create = unsafe extern "C" fn(*const c_char, Read, Print, Annotate, &mut u64) -> c_int;
type Disassemble = unsafe extern "C" fn(u64, u64, &mut Listing, &mut u64) -> c_int;
type Destroy = unsafe extern "C" fn(u64) -> c_int;

unsafe extern "C" fn read(from: u64, to: *mut u8, len: u64, listing: &mut Listing) -> u64 {
    let rest = &listing.code[from as usize..];
    let len = rest.len().min(len as usize);
    // SAFETY: comgr passes a buffer of its own, with room for what it asked for.
    unsafe { to.copy_from_nonoverlapping(rest.as_ptr(), len) };
    len as u64
}

unsafe extern "C" fn print(text: *const c_char, listing: &mut Listing) {
    // SAFETY: comgr passes a C string.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    listing.instructions.push(Instruction {
        address: listing.address,
        text: text.trim().into(),
    });
}

extern "C" fn annotate(_: u64, _: &mut Listing) {}

fn text_section(elf: &[u8]) -> object::Result<&[u8]> {
    let sections = FileHeader64::<LittleEndian>::parse(elf)?.sections(LittleEndian, elf)?;
    let (_, text) = sections.section_by_name(LittleEndian, b".text").unwrap();
    text.data(LittleEndian, elf)
}

/// `code` must have been compiled by this process, which has thereby loaded comgr.
pub fn disassemble(arch: &str, code: &CodeObject) -> Vec<Instruction> {
    let comgr = ["libamd_comgr.so.3", "libamd_comgr.so.2"]
        .into_iter()
        // SAFETY: hiprtc has already run this library's initialisers.
        .find_map(|name| unsafe { Library::new(name) }.ok())
        .expect("hiprtc loads comgr");
    // SAFETY: this type and the next two are those of amd_comgr.h.
    let create = unsafe { comgr.get::<Create>(b"amd_comgr_create_disassembly_info") }.unwrap();
    // SAFETY: as above.
    let next = unsafe { comgr.get::<Disassemble>(b"amd_comgr_disassemble_instruction") }.unwrap();
    // SAFETY: as above.
    let destroy = unsafe { comgr.get::<Destroy>(b"amd_comgr_destroy_disassembly_info") }.unwrap();

    let isa = CString::new(format!("amdgcn-amd-amdhsa--{arch}")).unwrap();
    let (mut handle, mut len) = (0, 0);
    // SAFETY: the name is a C string, and the callbacks are functions.
    let status = unsafe { create(isa.as_ptr(), read, print, annotate, &mut handle) };
    assert_eq!(status, 0, "comgr does not know {arch}");
    let mut listing = Listing {
        code: text_section(code.bytes()).unwrap(),
        address: 0,
        instructions: Vec::new(),
    };
    while listing.address < listing.code.len() as u64 {
        // SAFETY: the handle is live, and its callbacks take a `Listing`.
        let status = unsafe { next(handle, listing.address, &mut listing, &mut len) };
        assert_eq!(status, 0, "no instruction at {}", listing.address);
        listing.address += len;
    }
    // SAFETY: the handle is live, and is not used again.
    unsafe { destroy(handle) };
    listing.instructions
}

/// The instructions of each loop, which is whatever a backward branch spans.
pub fn loops(code: &[Instruction]) -> impl Iterator<Item = &[Instruction]> {
    code.iter().enumerate().filter_map(|(end, branch)| {
        let (name, offset) = branch.text.split_once(' ')?;
        let words = offset.parse::<u16>().ok()? as i16;
        let target = (branch.address + 4).checked_add_signed(4 * i64::from(words))?;
        let start = code.partition_point(|it| it.address < target);
        (name.contains("branch") && words < 0).then(|| &code[start..=end])
    })
}
