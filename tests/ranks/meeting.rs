//! What the releases of RCCL and NCCL need before ranks can meet, on the stand-in.

use std::io::{BufRead, BufReader};

use hipgraph::Device;

use crate::commands::{GENERATE, LLAMA, answer, refusal, split, start_rank, text};
use crate::harness::{Case, Outcome, cases};
use crate::ranks::Launch;

pub const CASES: &[Case] = cases![
    Cpu:
        a_library_whose_ranks_could_never_meet_is_refused,
        older_firmware_works_by_default_and_else_the_cure_is_named,
        a_rank_waits_for_rank_0_after_the_library_has_given_up;
];

const SCRATCH: &str = "HSA_NO_SCRATCH_RECLAIM";

fn a_library_whose_ranks_could_never_meet_is_refused(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    let mut command = split(
        &launch,
        LLAMA,
        &["generate", "Hello", "--rank-timeout", "5"],
    );
    launch.prepare_rank(&mut command, 0);
    let error = refusal(command.env("STAND_IN_VERSION", "22105").output()?);
    assert!(
        error.contains("2.22") && error.contains("ROCm 6.4"),
        "{error}"
    );
    Ok(())
}

fn older_firmware_works_by_default_and_else_the_cure_is_named(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    let mut command = split(&launch, LLAMA, &GENERATE);
    command
        .env("STAND_IN_OLD_FIRMWARE", "1")
        .env_remove(SCRATCH);
    assert!(!text(answer(command.spawn()?)).is_empty());

    // The command keeps a value that is set, and so gets the error of `Communicator::join`.
    launch.prepare_rank(&mut command, 0);
    let error = refusal(answer(command.env(SCRATCH, "0").spawn()?));
    assert!(
        error.contains(&format!("{SCRATCH}=1")) && !error.contains("address"),
        "{error}"
    );
    Ok(())
}

fn a_rank_waits_for_rank_0_after_the_library_has_given_up(device: &Device) -> Outcome {
    let launch = Launch::new(device, 2);
    let mut command = split(&launch, LLAMA, &GENERATE);
    launch.prepare_rank(&mut command, 1);
    let mut follower = command.env("STAND_IN_IMPATIENT", "1").spawn()?;
    let mut notices = BufReader::new(follower.stderr.take().unwrap()).lines();
    let refusals =
        (notices.by_ref().map_while(Result::ok)).filter(|it| it == "rank 0 is not there");
    assert_eq!(refusals.take(2).count(), 2);
    assert!(!text(answer(start_rank(&launch, 0, LLAMA, &GENERATE))).is_empty());
    assert!(follower.wait()?.success());
    Ok(())
}
