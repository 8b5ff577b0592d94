//! A capture that fails while the driver has it open, and the steps that follow.
#![allow(unsafe_code)]

use super::kernels::{Kernels, THREADS, fold_value};
use super::{expect_contents, expect_replays};
use crate::{Device, EagerReason, Engine, Error, Foreign, Plan, Result};

pub(super) fn check(device: &Device, kernels: &Kernels) -> Result<()> {
    let engine = Engine::new(device)?;
    let stream = engine.stream();
    let state = stream.zeros::<u32>(THREADS as usize)?;
    let mut expected = [0; THREADS as usize];
    let launch = |value: u32| {
        // SAFETY: the types are the kernel's, and `state` has an element for each thread.
        unsafe { stream.launch(&kernels.fold_value, (1, THREADS), &[&state, &value]) }
    };

    engine.capture((), || {
        launch(1)?;
        // SAFETY: the closure queues nothing.
        unsafe { stream.foreign(failing_once(), &[]) }?;
        launch(2)
    })?;
    if engine.plan(())? != Plan::Eager(EagerReason::StepFailed) {
        return Err(Error::other("the failure of a capture went unnoticed"));
    }
    engine.replay(())?;
    fold_value(&mut expected, 1);
    fold_value(&mut expected, 2);
    expect_contents(&engine, "the fallback to eager", &state, &expected)?;

    engine.capture((), || launch(3))?;
    engine.replay(())?;
    fold_value(&mut expected, 3);
    expect_contents(&engine, "the next capture's replay", &state, &expected)?;
    expect_replays(&engine, 1)
}

/// Its first call is the one inside the driver's capture.
fn failing_once() -> Foreign {
    let mut failure = Some(Error::other("the self-test fails this capture on purpose"));
    Foreign::new("failing once", move |_| failure.take().map_or(Ok(()), Err))
}
