//! Faults that users of other graph engines have reported, each restated as a promise of this one.
//! "Equal" means the same bits as an eager run. `docs/hazards.md` is the users' view of this list.

mod capture_failures;
#[path = "../common/mod.rs"]
mod common;
mod cost;
mod drops;
mod full_device;
mod interop;
mod lifetimes;
mod plans;
mod races;
mod values;

use common::harness;

fn main() -> std::process::ExitCode {
    harness::run(&[
        lifetimes::CASES,
        values::CASES,
        capture_failures::CASES,
        interop::CASES,
        drops::CASES,
        plans::CASES,
        races::CASES,
        full_device::CASES,
        cost::CASES,
    ])
}
