//! The device self-test passes on a sound device, and notices one that misbehaves.

use hipgraph::{Device, SelfTest};

fn with_fault(call: &'static str) -> SelfTest {
    let device = Device::cpu();
    device.faults().expect("it is the CPU").fail_next(call);
    device.self_test()
}

fn failed_checks(test: &SelfTest) -> Vec<&'static str> {
    let failed = test.checks.iter().filter(|check| check.failure.is_some());
    failed.map(|check| check.name).collect()
}

#[test]
fn the_cpu_passes_and_is_timed() {
    let test = Device::cpu().self_test();

    assert!(test.passed(), "{test:#?}");
    assert!(test.launch_time.is_some_and(|time| !time.is_zero()));
    assert!(test.node_time.is_some_and(|time| !time.is_zero()));
}

#[test]
fn a_driver_that_cannot_instantiate_fails_although_eager_results_are_right() {
    let test = with_fault("graph_instantiate");

    assert!(!test.passed());
    assert_eq!(
        failed_checks(&test),
        ["a replay of 500 nodes equals eager as parameters change"]
    );
    let mut failures = test.checks.iter().flat_map(|check| &check.failure);
    assert!(failures.all(|failure| failure.contains("graph_instantiate")));
}

#[test]
fn a_driver_that_cannot_patch_fails_that_check_alone() {
    assert_eq!(
        failed_checks(&with_fault("exec_patch")),
        ["a scalar is patched"]
    );
}

#[test]
fn a_device_with_no_memory_fails_and_is_not_timed() {
    let device = Device::cpu();
    device.faults().expect("it is the CPU").set_memory_limit(0);

    let test = device.self_test();

    assert!(!test.passed());
    assert_eq!((test.launch_time, test.node_time), (None, None));
}
