//! What the notes of an AMD code object say about its kernels.

use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;
use rmpv::Value;

/// The entries of `amdhsa.kernels`.
pub(crate) fn kernels(
    mut notes: NoteIterator<'_, FileHeader64<LittleEndian>>,
) -> Result<Vec<Value>, Box<dyn std::error::Error>> {
    let mut kernels = Vec::new();
    while let Some(note) = notes.next()? {
        if note.name() == b"AMDGPU" {
            let metadata = rmpv::decode::read_value(&mut note.desc())?;
            let listed = metadata["amdhsa.kernels"].as_array();
            kernels.extend(listed.into_iter().flatten().cloned());
        }
    }
    Ok(kernels)
}

/// The size of each argument that a launch of `kernel` must pass.
pub(crate) fn argument_bytes(kernel: &Value) -> Option<Vec<usize>> {
    let is_hidden =
        |arg: &Value| (arg[".value_kind"].as_str()).is_some_and(|it| it.starts_with("hidden_"));
    (kernel[".args"].as_array().into_iter().flatten())
        .filter(|arg| !is_hidden(arg))
        .map(|arg| Some(arg[".size"].as_u64()? as usize))
        .collect()
}
