//! What keeps "every kernel" true of [`KernelCheck::all`].

use std::fs;

use crate::model::kernels::Spec;
use crate::model::kernels::checks::KernelCheck;

const CARDS: [(&str, u32); 4] = [
    ("gfx942", 64),
    ("gfx1100", 32),
    ("gfx1201", 32),
    ("sm_90", 32),
];

/// The names of an enum's variants, read from its source.
fn variants(source: &str, name: &str) -> Vec<String> {
    let items = syn::parse_file(source).unwrap().items.into_iter();
    let mut enums = items.filter_map(|item| match item {
        syn::Item::Enum(it) if it.ident == name => Some(it.variants),
        _ => None,
    });
    enums
        .next()
        .unwrap()
        .iter()
        .map(|it| it.ident.to_string())
        .collect()
}

#[test]
fn the_checks_have_every_kind_of_kernel_in_every_quantised_type() {
    for (arch, wave_size) in CARDS {
        let checks = KernelCheck::all(arch, wave_size);
        let specs = Vec::from_iter(checks.iter().flat_map(|it| &it.cases[0].specs));
        let is = |spec: &Spec, kind: &str| format!("{spec:?}").starts_with(kind);
        for kind in variants(include_str!("../catalog.rs"), "Spec") {
            assert!(specs.iter().any(|it| is(it, &kind)), "{kind} on {arch}");
        }
        for block in variants(include_str!("../../quant/blocks.rs"), "BlockType") {
            let kinds = ["FusedLinear", "TiledLinear"].map(|it| [(it, false), (it, true)]);
            for (kind, uses_units) in kinds.into_iter().flatten().chain([("Embed", false)]) {
                let reads_it = |spec: &&Spec| {
                    is(spec, kind)
                        && spec.family().is_some() == uses_units
                        && format!("{spec:?}").contains(&format!("Blocks({block})"))
                };
                assert!(specs.iter().any(reads_it), "{block} in {kind} on {arch}");
            }
        }
        // More would take the report past its two minutes.
        assert!(specs.len() < 200, "{} programs for {arch}", specs.len());
    }
}

#[test]
fn the_checks_compile_every_file_that_has_a_kernel() {
    let checks = KernelCheck::all("gfx942", 64);
    let programs = checks.iter().flat_map(KernelCheck::programs);
    let texts = String::from_iter(programs.map(|it| it.outline()));
    let mut unchecked = Vec::new();
    for folder in fs::read_dir("kernels").unwrap() {
        for file in fs::read_dir(folder.unwrap().path()).unwrap() {
            let path = file.unwrap().path();
            let name = path.strip_prefix("kernels").unwrap().to_str().unwrap();
            let source = fs::read_to_string(&path).unwrap();
            let starts_kernel =
                |it: &str| it.starts_with("KERNEL ") || it.starts_with("extern \"C\" __global__");
            if source.lines().any(starts_kernel) && !texts.contains(&format!("\"{name}\":")) {
                unchecked.push(name.to_owned());
            }
        }
    }
    unchecked.sort();
    // The first makes no result, and runs in the benchmark. The self-test checks the others.
    let engines = ["bandwidth", "self_test", "transfer"].map(|it| format!("engine/{it}.hip"));
    assert_eq!(unchecked, engines);
}
