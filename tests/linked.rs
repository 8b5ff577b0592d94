//! Feature `link-hip`: the linker, and not a search at run time, supplies the HIP runtime.

use hipgraph::Backend;

#[test]
fn the_linked_runtime_fills_the_function_table() {
    let probe = Backend::Hip.probe();
    assert_eq!(probe.libraries[0], ("libamdhip64 (linked)".into(), None));
    assert!(probe.runtime_version.is_some(), "{probe:?}");
}
