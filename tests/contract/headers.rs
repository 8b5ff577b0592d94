//! The usual includes, and headers that are given as text.

use std::f64::consts;

use crate::common::*;

pub const CASES: &[Case] = cases![
    Gpus:
        the_usual_includes_give_the_usual_values,
        so_do_the_stand_ins_for_a_missing_sdk,
        a_header_given_as_text_is_included_and_is_part_of_the_cache_key;
];

const SOURCE: &str = include_str!("headers.hip");

fn the_usual_includes_give_the_usual_values(device: &Device) -> Outcome {
    check_values(device, SOURCE.into())
}

fn so_do_the_stand_ins_for_a_missing_sdk(device: &Device) -> Outcome {
    let blind = |text: &str| text.replace("__has_include(<", "__has_include(<absent/");
    let fp16 = blind(include_str!("../../kernels/include/hip_fp16.h"));
    let bf16 = blind(include_str!("../../kernels/include/hip_bf16.h"));
    let program = Program::new(SOURCE).header("hip/hip_fp16.h", fp16);
    check_values(device, program.header("hip/hip_bf16.h", bf16))
}

fn check_values(device: &Device, program: Program) -> Outcome {
    // A number, its bits as f16 and as bf16, and those of the square of each.
    const ROUNDINGS: [(f32, [u16; 2], [u16; 2]); 6] = [
        (-1.5, [0xbe00, 0xbfc0], [0x4080, 0x4010]),
        // Ties, which go to the even neighbour: two for f16, and two for bf16.
        (1. + 1. / 2048., [0x3c00, 0x3f80], [0x3c00, 0x3f80]),
        (1. + 3. / 2048., [0x3c02, 0x3f80], [0x3c04, 0x3f80]),
        (1. + 1. / 256., [0x3c04, 0x3f80], [0x3c08, 0x3f80]),
        (1. + 3. / 256., [0x3c0c, 0x3f82], [0x3c18, 0x3f84]),
        (f32::MAX, [0x7c00, 0x7f80], [0x7c00, 0x7f80]),
    ];
    let (module, ops) = (device.compile(program)?, Ops::new(device)?);
    let (constants, sum) = (ops.zeros::<f64>(15)?, ops.word(0)?);
    let (numbers, bits) = (ops.zeros::<f32>(7)?, ops.zeros::<u16>(6 * 7)?);
    ops.write(&numbers.view(..6)?, &ROUNDINGS.map(|it| it.0))?;
    // A NaN that rounding alone would make infinite.
    ops.write(&numbers.view(6..)?, &[f32::from_bits(0x7f80_0001)])?;
    let lanes = device.info().wave_size;
    // SAFETY: these are the kernels' types, and each buffer has the length that its kernel uses.
    unsafe {
        ops.launch(&module.kernel("constants")?, (1, 1), &[&constants])?;
        ops.launch(&module.kernel("narrow")?, (1, 7), &[&bits, &numbers])?;
        ops.launch(&module.kernel("sum_of_lanes")?, (1, lanes), &[&sum])?;
    }

    let expected = [
        f32::MAX.into(),
        f32::MIN_POSITIVE.into(),
        f32::EPSILON.into(),
        f64::MAX,
        f64::MIN_POSITIVE,
        f64::EPSILON,
        f64::NEG_INFINITY,
        f64::INFINITY,
        consts::PI,
        consts::E,
        consts::LN_2,
        consts::LOG2_E,
        consts::FRAC_1_SQRT_2,
        consts::FRAC_2_SQRT_PI,
        3.,
    ];
    assert_eq!(ops.read(&constants)?.wait()?, expected);
    let bits = ops.read(&bits)?.wait()?;
    for (bits, (number, [a, b], [aa, bb])) in bits.chunks(6).zip(ROUNDINGS) {
        assert_eq!(bits, [a, b, b, aa, bb, bb], "{number}");
    }
    for (nan, infinity) in bits[36..].iter().zip([0x7c00, 0x7f80, 0x7f80]) {
        assert!(nan & 0x7fff > infinity, "{nan:#x}");
    }
    assert_eq!(ops.get(&sum)?, [lanes * (lanes - 1) / 2]);
    Ok(())
}

fn a_header_given_as_text_is_included_and_is_part_of_the_cache_key(device: &Device) -> Outcome {
    let source = r#"
        #include "ops/outer.h"
        extern "C" __global__ void store(unsigned* to) { *to = VALUE; }"#;
    let ops = Ops::new(device)?;
    let word = ops.word(0)?;
    for value in [5, 6, 5] {
        let program = Program::new(source)
            .header("ops/outer.h", "#include <inner.h>")
            .header("inner.h", format!("#define VALUE {value}"));
        let store = device.compile(program)?.kernel("store")?;
        // SAFETY: the kernel takes one pointer, and writes one word.
        unsafe { ops.launch(&store, (1, 1), &[&word]) }?;
        assert_eq!(ops.get(&word)?, [value]);
    }
    Ok(())
}
