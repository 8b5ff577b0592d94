//! Users' own types, structs that hold buffers, and grids of `usize`.

use crate::common::*;

pub const CASES: &[Case] = cases![
    Everywhere:
        bools_arrays_null_buffers_and_users_types_arrive,
        a_struct_pins_its_buffers,
        a_struct_can_hold_the_steps_own_buffers,
        parameters_in_a_struct_change_between_replays,
        run_patches_a_struct_and_check_names_it,
        a_struct_cannot_hide_another_devices_buffer,
        a_wrong_number_of_arguments_is_refused,
        a_grid_can_be_a_usize_and_never_wraps;
];

fn kernels(device: &Device) -> Result<Module> {
    let choose = |call: &cpu::Call| {
        let extent = call.value::<[u32; 3]>(3)[2 * usize::from(call.value::<u8>(2))];
        // SAFETY: each pointer leads to one word, but the second may be null.
        unsafe { *call.pointer(0) = call.pointer::<u32>(1).as_ref().unwrap_or(&0) + extent };
    };
    let sum = |call: &cpu::Call| {
        let [terms @ .., is_doubled, to] = call.value::<[usize; 8]>(1);
        let mut total = u32::from(call.value::<u8>(0));
        for term in terms.chunks(3) {
            // SAFETY: the pointer is null, or leads to one word.
            let word = unsafe { (term[1] as *const u32).as_ref() };
            total += term[0] as u32 * word.unwrap_or(&0) + term[2] as u32;
        }
        // SAFETY: the pointer leads to one word.
        unsafe { *(to as *mut u32) = total << is_doubled };
    };
    let program = Program::new(include_str!("arguments.hip"));
    device.compile(program.cpu("choose", choose).cpu("sum", sum))
}

/// `scale * word + offset`, where the word is a pointer to one `u32` and the offset is a `u32`.
struct Term<'a>(u8, &'a dyn Arg, &'a dyn Arg);

const NOTHING: Term<'static> = Term(9, &None::<&Buffer<u32>>, &0u32);

impl Arg for Term<'_> {
    fn source(&self) -> ArgView<'_> {
        ArgView::fields([self.0.source(), self.1.source(), self.2.source()])
    }
}

struct Sum<'a>([Term<'a>; 2], &'a Buffer<u32>);

impl Arg for Sum<'_> {
    fn source(&self) -> ArgView<'_> {
        ArgView::fields([self.0.source(), true.source(), self.1.source()])
    }
}

/// Sets `to` to `2 * (1 + a + b)`.
fn sum(stream: &Stream, module: &Module, to: &Buffer<u32>, terms: [Term<'_>; 2]) -> Result<()> {
    // SAFETY: `Sum` has the kernel's fields, and every caller's pointers lead to one word.
    unsafe { stream.launch(&module.kernel("sum")?, (1, 1), &[&1u8, &Sum(terms, to)]) }
}

fn bools_arrays_null_buffers_and_users_types_arrive(device: &Device) -> Outcome {
    struct Tensor(Buffer<u32>);
    impl Arg for Tensor {
        fn source(&self) -> ArgView<'_> {
            self.0.source()
        }
    }
    struct Cube(u32);
    impl Arg for Cube {
        fn source(&self) -> ArgView<'_> {
            ArgView::value([self.0; 3])
        }
    }

    let (engine, ops) = rig(device)?;
    let choose = kernels(device)?.kernel("choose")?;
    let (to, word) = (Tensor(ops.word(0)?), ops.word(100)?);
    let lists: [([&dyn Arg; 4], u32); 5] = [
        ([&to, &Some(&word), &true, &[1u32, 2, 3]], 103),
        ([&to, &Some(word.clone()), &false, &[1u32, 2, 3]], 101),
        ([&to, &word, &false, &Cube(7)], 107),
        ([&to, &None::<&Buffer<u32>>, &false, &Cube(7)], 7),
        ([&to, &None::<Buffer<u32>>, &false, &Cube(8)], 8),
    ];
    for (args, expected) in lists {
        // SAFETY: these are the kernel's types, and each pointer is null or leads to one word.
        let step = || unsafe { ops.launch(&choose, (1, 1), &args) };
        engine.run(0, step)?;
        assert_eq!(ops.get(&to.0)?, [expected]);
        ops.write(&to.0, &[0])?;
        step()?;
        assert_eq!(ops.get(&to.0)?, [expected]);
    }
    Ok(())
}

fn a_struct_pins_its_buffers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (module, to) = (kernels(device)?, ops.word(0)?);
    let words = ops.zeros::<u32>(2)?;
    ops.write(&words, &[10, 20])?;
    let second = words.view(1..)?;
    engine.capture(0, || {
        sum(
            &ops,
            &module,
            &to,
            [Term(2, &words, &3u32), Term(5, &second, &4u32)],
        )
    })?;
    drop((words, second));
    let _would_reuse_its_memory = ops.word(99)?;
    engine.replay(0)?;
    assert_eq!(ops.get(&to)?, [2 * (1 + 23 + 104)]);
    Ok(())
}

fn a_struct_can_hold_the_steps_own_buffers(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (module, from) = (kernels(device)?, ops.word(0)?);
    for value in 1..5 {
        ops.write(&from, &[value])?;
        let mut output = None;
        let mut step = || {
            // `a` is named only in structs, and must not share scratch with `b`.
            let a = ops.zeros::<u32>(1)?;
            sum(&ops, &module, &a, [Term(1, &from, &0u32), NOTHING])?;
            let b = ops.zeros::<u32>(1)?;
            ops.add(&b, 50)?;
            let to = output.insert(ops.zeros::<u32>(1)?);
            sum(&ops, &module, to, [Term(1, &a, &0u32), Term(1, &b, &0u32)])
        };
        if value == 1 {
            step()?
        } else {
            engine.run(0, step)?
        }
        assert_eq!(ops.get(&output.unwrap())?, [2 * (1 + 2 * (1 + value) + 50)]);
    }
    assert_eq!(counters(&engine).captures, 1);
    Ok(())
}

fn parameters_in_a_struct_change_between_replays(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (module, to) = (kernels(device)?, ops.word(0)?);
    let (param, offset) = (engine.param(0u32)?, Patched::scalar(0u32));
    let word = Patched::buffer(&ops.word(0)?);
    engine.capture(0, || {
        sum(
            &ops,
            &module,
            &to,
            [Term(1, &param, &0u32), Term(10, &word, &offset)],
        )
    })?;
    for value in 1..4 {
        param.set(value)?;
        word.set(&ops.word(value)?)?;
        offset.set(100 * value)?;
        engine.replay(0)?;
        assert_eq!(ops.get(&to)?, [2 * (1 + 111 * value)]);
    }
    Ok(())
}

fn run_patches_a_struct_and_check_names_it(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (module, to) = (kernels(device)?, ops.word(0)?);
    let words = [ops.word(3)?, ops.word(4)?];
    let step = |word: usize, offset: u32| {
        sum(
            &ops,
            &module,
            &to,
            [NOTHING, Term(1, &words[word], &offset)],
        )
    };
    for (word, offset, expected) in [(0, 0, 8), (0, 0, 8), (1, 0, 10), (1, 5, 20)] {
        engine.run(0, || step(word, offset))?;
        assert_eq!(ops.get(&to)?, [expected]);
    }
    let counters = counters(&engine);
    assert_eq!((counters.captures, counters.patches), (1, 2));

    engine.capture(1, || step(0, 0))?;
    engine.check(1, || step(0, 0))?;
    for (word, offset) in [(1, 0), (0, 5)] {
        let checked = engine.check(1, || step(word, offset));
        assert_fails!(checked, Error::Mismatch(it) if it.argument == Some(1));
    }
    Ok(())
}

fn a_struct_cannot_hide_another_devices_buffer(device: &Device) -> Outcome {
    let (ops, module) = (Ops::new(device)?, kernels(device)?);
    let foreign = reopen(device, |_| {})?.stream()?.zeros::<u32>(1)?;
    let launched = sum(
        &ops,
        &module,
        &ops.word(0)?,
        [NOTHING, Term(1, &foreign, &0u32)],
    );
    assert_eq!(
        launched.unwrap_err().to_string(),
        ops.add(&foreign, 1).unwrap_err().to_string()
    );
    Ok(())
}

fn a_wrong_number_of_arguments_is_refused(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (choose, to) = (kernels(device)?.kernel("choose")?, ops.word(0)?);
    let args: [&dyn Arg; 5] = [&to, &to, &true, &[1u32; 3], &0u32];
    for count in [0, 3, 5] {
        // SAFETY: the engine refuses these lists, so nothing runs.
        let step = || unsafe { ops.launch(&choose, (1, 1), &args[..count]) };
        let says = format!("it takes 4 arguments, and {count} were given");
        assert_fails!(step(), Error::InvalidLaunch { reason, .. } if *reason == says);
        assert_fails!(engine.capture(0, step), Error::InvalidLaunch { .. });
    }
    assert_eq!(ops.get(&to)?, [0]);
    Ok(())
}

fn a_grid_can_be_a_usize_and_never_wraps(device: &Device) -> Outcome {
    let (engine, ops) = rig(device)?;
    let (total, three) = (ops.word(0)?, 3usize);
    ops.count_blocks(&total, Launch::new(three, 1))?;
    assert_eq!(ops.get(&total)?, [3]);
    assert_eq!(Dim3::from([three, 2]), Dim3::from((3, 2, 1)));
    assert_eq!(Dim3::from((three as _, three.try_into()?)), [3, 3].into());

    // Cut to 32 bits, this would be 1.
    let huge = (1usize << 32) + 1;
    for shape in [
        Launch::new(huge, 1),
        Launch::new([1, 1, huge], 1),
        Launch::new(1, huge),
        Launch::new(-1, 1),
        Launch::new(1, -1),
    ] {
        assert_fails!(ops.count_blocks(&total, shape), Error::InvalidLaunch { .. });
    }
    let grid = Patched::grid(three);
    engine.capture(0, || ops.count_blocks(&total, Launch::patched(&grid, 1)))?;
    grid.set(huge)?;
    assert_fails!(engine.replay(0), Error::InvalidLaunch { .. });
    Ok(())
}
