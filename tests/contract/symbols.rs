//! Template kernels, and a module's global variables.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        a_template_is_launched_by_its_name_expression,
        a_global_is_a_buffer_of_its_own_module,
        a_step_can_write_and_read_globals,
        a_global_keeps_its_module_loaded,
        a_missing_or_mistyped_global_is_refused;
    Cpu:
        a_module_is_unloaded_once_its_globals_are_gone;
];

const TWICE: &str = "ops::scale<unsigned, 2>";
const THRICE: &str = "ops::scale<unsigned int,3>";

fn symbols() -> Program {
    let scale = |by: u32| {
        move |call: &cpu::Call| {
            // SAFETY: the argument is one word, and the variable is declared below.
            unsafe { *call.pointer::<u32>(0) *= by * u32::from(*call.global::<u16>("ops::shorts")) }
        }
    };
    Program::new(include_str!("symbols.hip"))
        .name_expression(TWICE)
        .name_expression(THRICE)
        .name_expression("&ops::shorts")
        .cpu(TWICE, scale(2))
        .cpu(THRICE, scale(3))
        .cpu("accumulate", |call| {
            let index = call.value::<u32>(0) as usize;
            // SAFETY: both variables are declared below, and every index is under 3.
            unsafe { *call.global::<u32>("total") += *call.global::<u32>("terms").add(index) }
        })
        .cpu_global("total", &[7u32])
        .cpu_global("terms", &[1u32, 2, 3])
        .cpu_global("ops::shorts", &[4u16, 5])
}

fn accumulate(stream: &Stream, module: &Module, index: u32) -> Result<()> {
    assert!(index < 3);
    // SAFETY: the kernel takes an index into its three terms.
    unsafe { stream.launch(&module.kernel("accumulate")?, (1, 1), &[&index]) }
}

fn a_template_is_launched_by_its_name_expression(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    // The second module comes from the disk cache.
    for _ in 0..2 {
        let (module, word) = (device.compile(symbols())?, ops.word(1)?);
        for (name, product) in [(TWICE, 8), (THRICE, 96)] {
            let kernel = module.kernel(name)?;
            assert_eq!(kernel.name(), name);
            // SAFETY: the kernel takes a pointer to one word.
            unsafe { ops.launch(&kernel, (1, 1), &[&word]) }?;
            assert_eq!(ops.get(&word)?, [product]);
            // SAFETY: the engine refuses this list, so nothing runs.
            let launched = unsafe { ops.launch(&kernel, (1, 1), &[]) };
            assert_fails!(launched, Error::InvalidLaunch { .. });
        }
        let unnamed = module.kernel("ops::scale<float, 2>");
        assert_fails!(unnamed, Error::KernelNotFound { .. });
    }
    Ok(())
}

fn a_global_is_a_buffer_of_its_own_module(device: &Device) -> Outcome {
    let ops = Ops::new(device)?;
    let (module, other) = (device.compile(symbols())?, device.compile(symbols())?);
    let (total, terms) = (module.global("total")?, module.global("terms")?);
    assert_eq!(ops.get(&terms)?, [1, 2, 3]);
    accumulate(&ops, &module, 1)?;
    ops.write(&terms.view(1..)?, &[20, 30])?;
    accumulate(&ops, &module, 1)?;
    ops.add(&total, 100)?;
    assert_eq!(ops.get(&total)?, [129]);
    assert_eq!(ops.get(&other.global::<u32>("total")?)?, [7]);
    let shorts = module.global::<u16>("ops::shorts")?;
    assert_eq!(ops.read(&shorts)?.wait()?, [4, 5]);
    Ok(())
}

fn a_step_can_write_and_read_globals(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let module = device.compile(symbols())?;
    let (term, seen) = (ops.word(0)?, ops.word(0)?);
    let step = || {
        ops.copy(&module.global("terms")?.view(..1)?, &term)?;
        accumulate(&ops, &module, 0)?;
        ops.copy(&seen, &module.global("total")?)
    };
    engine.capture(0, step)?;
    let mut expected = 7;
    for value in 10..16 {
        ops.write(&term, &[value])?;
        match value % 2 {
            0 => engine.replay(0)?,
            _ => engine.run(1, step)?,
        }
        expected += value;
        assert_eq!(ops.get(&seen)?, [expected]);
    }
    assert_eq!(counters(&engine).patches, 0);
    Ok(())
}

fn a_global_keeps_its_module_loaded(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let total = device.compile(symbols())?.global::<u32>("total")?;
    device.trim()?;
    ops.add(&total, 1)?;
    let seen = ops.word(0)?;
    engine.capture(0, || ops.copy(&seen, &total))?;
    drop(total);
    device.trim()?;
    let _takes_its_place = device.compile(symbols())?;
    engine.replay(0)?;
    assert_eq!(ops.get(&seen)?, [8]);
    Ok(())
}

fn a_module_is_unloaded_once_its_globals_are_gone(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let token = Token::default();
    let owned = token.clone();
    let program = symbols().cpu("owner", move |_| assert!(owned.is_held()));
    let total = device.compile(program)?.global::<u32>("total")?;
    engine.capture(0, || ops.add(&total, 1))?;
    drop(total);
    device.trim()?;
    assert!(token.is_held());
    engine.replay(0)?;
    engine.clear()?;
    device.trim()?;
    assert!(!token.is_held());
    Ok(())
}

fn a_missing_or_mistyped_global_is_refused(device: &Device) -> Outcome {
    let module = device.compile(symbols())?;
    for absent in ["absent", "accumulate", "zero\0byte"] {
        let found = module.global::<u8>(absent);
        assert_fails!(found, Error::GlobalNotFound { name, .. } if name == absent);
    }
    assert_fails!(module.global::<u64>("terms"), Error::InvalidArgument(_));
    assert_eq!(module.global::<u8>("terms")?.len(), 12);
    Ok(())
}
