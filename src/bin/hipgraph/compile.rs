//! `hipgraph compile`.

use std::io::Write;

use hipgraph::model::Decoder;
use hipgraph::{CodeObject, Compiler, DeviceOptions};
use serde_json::json;

use crate::Result;
use crate::args::Compile;
use crate::open::{self, Model};
use crate::output::notice;

pub fn run(args: &Compile) -> Result {
    let compiler =
        |arch: &String| Compiler::new(arch).map_err(|error| format!("--arch {arch}: {error}"));
    let compilers = args
        .arch
        .iter()
        .map(compiler)
        .collect::<std::result::Result<Vec<_>, _>>()?;
    // Elsewhere a cache that cannot be written only costs time, but here it is the whole point.
    let cure = "set HIPGRAPH_CACHE_DIR to a folder that can be written";
    let cache = (DeviceOptions::default().kernel_cache)
        .ok_or(format!("there is no cache folder; {cure}"))?;
    (std::fs::create_dir_all(&cache).and_then(|()| tempfile::tempfile_in(&cache)))
        .map_err(|cause| format!("cannot write to {}: {cause}; {cure}", cache.display()))?;

    let model = Model::open(&args.model.weights, args.model.shape.as_deref())?;
    let source = model.source();
    let source = open::quantized(&source, args.model.weights.quantize);
    for compiler in &compilers {
        let report = |kernel: &str, code: CodeObject| {
            let (arch, bytes, spills) = (
                compiler.arch(),
                code.bytes().len(),
                code.spilled_registers(),
            );
            let line = match spills {
                _ if args.json => {
                    json!({"kernel": kernel, "arch": arch, "bytes": bytes, "spilled_registers": spills}).to_string()
                }
                Some(spills @ 1..) => format!("{arch:8} {kernel:40} {bytes:7} bytes, {spills} registers spilled"),
                _ => format!("{arch:8} {kernel:40} {bytes:7} bytes"),
            };
            writeln!(std::io::stdout(), "{line}")
        };
        report("transfer", compiler.compile_builtins()?)?;
        for program in Decoder::split_programs(source, compiler, args.tensor_parallel)? {
            report(program.name(), compiler.compile(&program)?)?;
        }
    }
    notice!("The kernels are in {}.", cache.display());
    Ok(())
}
