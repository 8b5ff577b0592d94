//! `hipgraph compile`.

use std::io::ErrorKind;

use hipgraph::model::{Decoder, DecoderOptions, Source};
use hipgraph::{CodeObject, Compiler, DeviceOptions};
use serde_json::json;

use crate::Result;
use crate::args::{Compile, Drafting};
use crate::open::Model;
use crate::output::{Results, notice};

pub fn run(args: &Compile) -> Result {
    let cache = (DeviceOptions::default().kernel_cache)
        .ok_or("there is no cache folder; set HIPGRAPH_CACHE_DIR to one that can be written")?;
    let mut compilers = Vec::new();
    for arch in &args.arch {
        let compiler = Compiler::new(arch).map_err(|error| format!("--arch {arch}: {error}"))?;
        compilers.push(compiler.with_required_cache(cache.clone()));
    }

    let model = Model::open(&args.model.weights, args.model.shape.as_deref())?;
    let drafting = Drafting {
        draft_model: args.draft_model.clone(),
        ..Drafting::default()
    };
    drafting.on_ranks(args.tensor_parallel).with_source(
        model.source(),
        args.model.weights.quantize,
        DecoderOptions::default(),
        |source, _| compile(args, source, &compilers),
    )?;
    notice!("The kernels are in {}.", cache.display());
    Ok(())
}

fn compile(args: &Compile, source: Source<'_>, compilers: &[Compiler]) -> Result {
    for compiler in compilers {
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
            match writeln!(Results::new(), "{line}") {
                // A reader such as `head` has seen enough, but the cache must still be filled.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
                outcome => outcome,
            }
        };
        report("transfer", compiler.compile_builtins()?)?;
        for program in Decoder::split_programs(source, compiler, args.tensor_parallel)? {
            report(program.name(), compiler.compile(&program)?)?;
        }
    }
    Ok(())
}
