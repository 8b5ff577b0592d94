//! Run-time compilation, its disk cache, and code that was compiled ahead of time.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_missing_kernel_is_named_in_the_error;
    Gpus:
        a_compile_error_carries_the_compilers_log,
        defines_and_the_wave_size_reach_the_kernel,
        an_unknown_architecture_is_an_error,
        the_disk_cache_is_keyed_by_source_options_and_architecture,
        a_damaged_cache_entry_is_compiled_again,
        compilers_can_share_one_cache_folder,
        a_cache_that_cannot_be_written_costs_only_a_compile,
        precompiled_code_loads_and_a_truncated_file_is_refused;
];

fn a_missing_kernel_is_named_in_the_error(device: &Device) -> Outcome {
    let module = device.compile(program())?;
    assert_fails!(module.kernel("absent"), Error::KernelNotFound { name, .. } if name == "absent");
    assert_eq!(module.kernel("fold")?.name(), "fold");
    Ok(())
}

fn a_compile_error_carries_the_compilers_log(device: &Device) -> Outcome {
    let broken = Program::new("\n\n__global__ void f() { undeclared_name(); }").named("broken");
    assert_fails!(
        device.compile(broken),
        Error::Compile { program, log, .. } if program == "broken"
            && log.contains("undeclared_name")
            && (log.contains("broken.hip:3:") || log.contains("broken.hip(3)"))
    );
    assert_fails!(
        device.compile(storing("1").option("--no-such-option")),
        Error::Compile { .. }
    );
    assert_fails!(
        device.compile(storing("1").overlap()),
        Error::Compile { .. }
    );
    Ok(())
}

fn defines_and_the_wave_size_reach_the_kernel(device: &Device) -> Outcome {
    let wave_size = device.info().wave_size;
    for (value, expected) in [
        ("7", 7),
        ("HIPGRAPH_WAVE_SIZE", wave_size),
        ("warpSize", wave_size),
    ] {
        assert_eq!(stored(device, &device.compile(storing(value))?)?, expected);
    }
    Ok(())
}

fn an_unknown_architecture_is_an_error(device: &Device) -> Outcome {
    let unknown = if device.info().backend == Backend::Hip {
        "gfx9999"
    } else {
        "sm_999"
    };
    assert_fails!(Compiler::new(unknown), Error::UnknownArch { known, .. } if known.contains(&device.info().arch));
    assert_fails!(Compiler::new("x86"), Error::InvalidArgument(_));
    Ok(())
}

fn the_disk_cache_is_keyed_by_source_options_and_architecture(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let compiler = cached_in(device, folder.path())?;
    compiler.compile(storing("1"))?;
    let first = entries(folder.path())?;
    cached_in(device, folder.path())?.compile(storing("1"))?;
    assert_eq!(entries(folder.path())?, first, "a hit writes nothing");

    compiler.compile(storing("2"))?;
    compiler.compile(storing("1").option("-DUNUSED"))?;
    compiler.compile(Program::new(format!("{STORE}\n")).define("VALUE", 1))?;
    let others = if device.info().backend == Backend::Hip {
        ["gfx90a", "gfx942"]
    } else {
        ["sm_80", "sm_90"]
    };
    let other = others[usize::from(others[0] == compiler.arch())];
    Compiler::new(other)?
        .with_cache(Some(folder.path().into()))
        .compile(storing("1"))?;
    assert_eq!(entries(folder.path())?.len(), 5);
    Ok(())
}

fn a_damaged_cache_entry_is_compiled_again(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let compiler = cached_in(device, folder.path())?;
    compiler.compile(storing("3"))?;
    let (path, _) = entries(folder.path())?.remove(0);
    let whole = fs::read(&path)?;
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [&whole[..whole.len() / 2], &flipped] {
        fs::write(&path, damaged)?;
        assert_eq!(
            loaded_and_stored(device, &compiler.compile(storing("3"))?)?,
            3
        );
        assert_ne!(fs::read(&path)?, damaged);
    }
    Ok(())
}

fn compilers_can_share_one_cache_folder(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let compile = || cached_in(device, folder.path())?.compile(storing("4"));
    std::thread::scope(|scope| {
        for worker in [(); 3].map(|()| scope.spawn(compile)) {
            assert_eq!(loaded_and_stored(device, &worker.join().unwrap()?)?, 4);
        }
        Outcome::Ok(())
    })?;
    assert_eq!(entries(folder.path())?.len(), 1);
    Ok(())
}

fn a_cache_that_cannot_be_written_costs_only_a_compile(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let compiler = cached_in(device, folder.path())?;
    compiler.compile(storing("5"))?;
    // Permissions do not bind root, but nobody can make a folder inside a file.
    let impossible = cached_in(device, &entries(folder.path())?[0].0.join("cache"))?;
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o555))?;
    for (compiler, value) in [(&compiler, 5), (&compiler, 6), (&impossible, 7)] {
        let code = compiler.compile(storing(&value.to_string()))?;
        assert_eq!(loaded_and_stored(device, &code)?, value);
    }
    Ok(fs::set_permissions(
        folder.path(),
        fs::Permissions::from_mode(0o755),
    )?)
}

fn precompiled_code_loads_and_a_truncated_file_is_refused(device: &Device) -> Outcome {
    let compiler = Compiler::new(&device.info().arch)?.with_cache(None);
    let file = compiler.compile(storing("8"))?.bytes().to_vec();
    assert_fails!(
        CodeObject::new(&file[..file.len() / 2]),
        Error::InvalidArgument(_)
    );
    assert_fails!(CodeObject::new("not code"), Error::InvalidArgument(_));
    assert_eq!(loaded_and_stored(device, &CodeObject::new(file)?)?, 8);
    Ok(())
}

const STORE: &str = r#"extern "C" __global__ void store(unsigned* to) { *to = VALUE; }"#;

fn storing(value: &str) -> Program {
    Program::new(STORE).define("VALUE", value)
}

/// Runs the kernel of a module made from [`STORE`].
fn stored(device: &Device, module: &Module) -> Result<u32> {
    let stream = device.stream()?;
    let word = stream.zeros::<u32>(1)?;
    // SAFETY: the kernel takes one pointer, and writes one word.
    unsafe { stream.launch(&module.kernel("store")?, (1, 1), &[&word]) }?;
    Ok(stream.read(&word)?.wait()?[0])
}

fn loaded_and_stored(device: &Device, code: &CodeObject) -> Result<u32> {
    // SAFETY: every caller passes a compiler's whole output.
    stored(device, &unsafe { device.load(code) }?)
}

fn cached_in(device: &Device, folder: &Path) -> Result<Compiler> {
    Ok(Compiler::new(&device.info().arch)?.with_cache(Some(folder.into())))
}

/// Each file's path and inode, which changes when the file is replaced.
fn entries(folder: &Path) -> std::io::Result<Vec<(PathBuf, u64)>> {
    let describe = |entry: fs::DirEntry| Ok((entry.path(), entry.metadata()?.ino()));
    fs::read_dir(folder)?
        .map(|entry| describe(entry?))
        .collect()
}
