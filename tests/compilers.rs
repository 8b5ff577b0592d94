//! Headers and name expressions under the real hiprtc and NVRTC, with or without their SDKs, on a
//! machine with no GPU. `.ci/run` asks for these tests with `--ignored`, as it does for `toolchains`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hipgraph::{CodeObject, Compiler, Error, Program};

const STORE: &str = r#"extern "C" __global__ void store(unsigned* to) { *to = VALUE; }"#;
/// A number that shows in the code as these four bytes.
const VALUE: u32 = 0x1234_5678;

/// Declares each test once for each compiler.
macro_rules! for_both {
    ($($test:ident),* $(,)?) => {
        for_both!(hiprtc, "gfx942", "needs hiprtc": $($test)*);
        for_both!(nvrtc, "sm_90", "needs NVRTC": $($test)*);
    };
    ($module:ident, $arch:literal, $reason:literal: $($test:ident)*) => {
        mod $module {$(
            #[test]
            #[ignore = $reason]
            fn $test() {
                let cache = tempfile::tempdir().unwrap();
                let compiler = hipgraph::Compiler::new($arch).unwrap();
                super::$test(&compiler.with_cache(Some(cache.path().into())), cache.path());
            }
        )*}
    };
}
for_both![
    the_contracts_sources_compile,
    the_example_of_speculation_compiles,
    a_program_can_declare_the_c_librarys_names_itself,
    a_programs_own_headers_come_before_the_stand_ins,
    headers_given_as_text_are_cached_by_their_text,
    a_file_included_by_a_given_header_is_not_cached,
    name_expressions_are_cached_with_their_symbols,
    a_bad_header_or_name_expression_is_an_error,
];

fn compile(compiler: &Compiler, program: impl Into<Program>) -> CodeObject {
    (compiler.compile(program)).unwrap_or_else(|error| panic!("{error}"))
}

fn holds(code: &CodeObject, bytes: &[u8]) -> bool {
    code.bytes().windows(bytes.len()).any(|it| it == bytes)
}

fn including(name: &str) -> Program {
    Program::new(format!("#include \"{name}\"\n{STORE}"))
}

fn defining(value: u32) -> String {
    format!("#define VALUE {value}")
}

/// The inode of each entry, which changes when it is compiled again.
fn entries(cache: &Path) -> Vec<u64> {
    let entries = fs::read_dir(cache).unwrap();
    Vec::from_iter(entries.map(|it| it.unwrap().metadata().unwrap().ino()))
}

fn the_contracts_sources_compile(compiler: &Compiler, cache: &Path) {
    compile(compiler, include_str!("contract/headers.hip"));
    compile(compiler, include_str!("contract/arguments.hip"));
    assert_eq!(entries(cache).len(), 2, "the usual includes are cached");
}

fn the_example_of_speculation_compiles(compiler: &Compiler, _: &Path) {
    let program = Program::new(include_str!("../examples/speculate/kernels.hip"));
    let code = compile(
        compiler,
        program.define("VOCABULARY", 97).define("DRAFTS", 3),
    );
    assert!(holds(&code, b"verify"));
}

fn a_program_can_declare_the_c_librarys_names_itself(compiler: &Compiler, _: &Path) {
    let own = "typedef unsigned uint32_t; typedef unsigned long long uint64_t; typedef char int8_t;
               constexpr float FLT_MAX = 3e38f;";
    for include in ["", "#include <hip/hip_runtime.h>"] {
        let program = Program::new(format!("{include}\n{own}\n{STORE}"));
        compile(compiler, program.define("VALUE", 1));
    }
}

fn a_programs_own_headers_come_before_the_stand_ins(compiler: &Compiler, _: &Path) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("hip")).unwrap();
    fs::write(folder.path().join("hip/hip_fp16.h"), defining(VALUE)).unwrap();
    for program in [
        including("hip/hip_fp16.h").option(format!("-I{}", folder.path().display())),
        including("math.h").header("math.h", defining(VALUE)),
    ] {
        assert!(holds(&compile(compiler, program), &VALUE.to_le_bytes()));
    }
}

fn headers_given_as_text_are_cached_by_their_text(compiler: &Compiler, cache: &Path) {
    let check = |value: u32| {
        let program = including("ops/outer.h")
            .header("ops/outer.h", "#include <inner.h>\n#include <empty.h>")
            .header("empty.h", "")
            .header("inner.h", defining(value));
        assert!(holds(&compile(compiler, program), &value.to_le_bytes()));
        entries(cache)
    };
    assert_eq!(check(VALUE).len(), 1);
    let both = check(VALUE + 1);
    assert_eq!((both.len(), check(VALUE)), (2, both));
}

fn a_file_included_by_a_given_header_is_not_cached(compiler: &Compiler, cache: &Path) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let outer = format!("#include \"{}\"", file.path().display());
    fs::write(&file, defining(VALUE)).unwrap();
    let code = compile(compiler, including("outer.h").header("outer.h", outer));
    assert!(holds(&code, &VALUE.to_le_bytes()));
    assert_eq!(entries(cache).len(), 0);
}

fn name_expressions_are_cached_with_their_symbols(compiler: &Compiler, cache: &Path) {
    let names = [
        ("ops::scale<unsigned int, 2>", "_ZN3ops5scaleIjLi2EEEvPT_"),
        ("&ops::scale<float,3>", "_ZN3ops5scaleIfLi3EEEvPT_"),
        ("&ops::shorts", "_ZN3ops6shortsE"),
    ];
    let check = |names: &[(&str, &str)]| {
        let source = Program::new(include_str!("contract/symbols.hip"));
        let program = (names.iter()).fold(source, |program, it| program.name_expression(it.0));
        let code = compile(compiler, program);
        for (expression, symbol) in names {
            assert_eq!(code.lowered_name(expression), Some(*symbol));
            assert!(holds(&code, symbol.as_bytes()), "{symbol}");
        }
        entries(cache)
    };
    assert_eq!(check(&names[..1]).len(), 1);
    assert_eq!(check(&names[1..2]).len(), 2);
    assert_eq!(check(&names), check(&names));
}

fn a_bad_header_or_name_expression_is_an_error(compiler: &Compiler, _: &Path) {
    let plain = || Program::new(STORE).define("VALUE", 1);
    for (program, says) in [
        (plain().header("../up.h", ""), "cannot be named"),
        (plain().header("/root.h", ""), "cannot be named"),
        (plain().header("", ""), "cannot be named"),
        (including("a.h").header("a.h", "\0"), "zero byte"),
        (including("a.h").header("a.h", "\nundeclared x;"), "a.h"),
        (including("absent.h"), "absent.h"),
        (plain().name_expression("absent<int>"), "absent"),
        (plain().name_expression(""), "name expression"),
    ] {
        match compiler.compile(program) {
            Err(Error::Compile { log, .. }) => assert!(log.contains(says), "{says}: {log}"),
            other => panic!("{says}: {other:?}"),
        }
    }
}
