//! The checks of plans. On the CPU, twins stand in for the kernels of a card with matrix units.

use std::sync::mpsc;
use std::time::Instant;

use super::*;
use crate::model::execute::drafting::Lineup;
use crate::model::execute::load::plans;
use crate::model::kernels::gpu;
use crate::model::layers::Bounds;
use crate::model::{Checkpoint, Config, DecoderOptions, Quantization, Source};
use crate::{Backend, DeviceOptions};

fn plan(source: Source<'_>, target: Target, bounds: Bounds) -> Vec<Plan> {
    plans(
        &Lineup::new(source, &DecoderOptions::default()).unwrap(),
        target,
        bounds,
        false,
    )
}

fn tiny(name: &str, barred: &Barred) -> Vec<Plan> {
    let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
    let bounds = Bounds {
        batch: 8,
        step_tokens: 64,
        round_rows: 8,
        ..Bounds::widest(64)
    };
    plan(
        (&checkpoint).into(),
        barred.apply_to(Target::new("gfx942", 64, 1)),
        bounds,
    )
}

fn load(device: &Device, plan: &Plan) -> Kernels {
    plan.resources
        .catalog
        .load(device, mpsc::channel().0)
        .unwrap()
}

fn families(plans: &[Plan]) -> Vec<Family> {
    let checks = UnitCheck::all(&plans[0].resources.catalog);
    let all = [Family::Products, Family::Attention, Family::Delta].into_iter();
    all.filter(|family| checks.iter().any(|it| it.family == *family))
        .collect()
}

#[test]
fn a_barred_family_leaves_the_plan_and_products_take_all_with_them() {
    use Family::{Attention, Delta, Products};
    let left = |barred: &[Family]| {
        let barred = Barred(barred.iter().map(|it| (*it, String::new())).collect());
        families(&tiny("qwen3_5", &barred))
    };
    assert_eq!(left(&[]), [Products, Attention, Delta]);
    assert_eq!(left(&[Attention]), [Products, Delta]);
    assert_eq!(left(&[Delta]), [Products, Attention]);
    assert_eq!(left(&[Products]), []);
}

#[test]
fn a_verdict_is_reached_once_and_a_fault_bars_its_family_at_every_start() {
    let cache = tempfile::tempdir().unwrap();
    let options = DeviceOptions {
        kernel_cache: Some(cache.path().into()),
        ..DeviceOptions::default()
    };
    let device = Device::open_with(Backend::Cpu, 0, &options).unwrap();
    let (mut barred, plans) = (Barred::default(), tiny("llama", &Barred::default()));
    let unchecked = Unchecked::of(&device, &plans, &mut barred).unwrap();
    assert!(
        unchecked
            .run(&device, &[load(&device, &plans[0])], &mut barred)
            .unwrap()
    );
    assert!(
        Unchecked::of(&device, &plans, &mut barred)
            .unwrap()
            .0
            .is_empty()
    );
    assert_eq!(barred.fault(), None);

    // These kernels have another epsilon than their twins, and so normalise wrongly.
    let mut faulty = tiny("llama", &barred);
    faulty[0].resources.catalog.sizes.epsilon = 100.0;
    assert!(
        !unchecked
            .run(&device, &[load(&device, &faulty[0])], &mut barred)
            .unwrap()
    );
    let fault = barred.fault().unwrap();
    assert!(
        fault.starts_with("gemm-") && fault.contains("disagrees with its twin"),
        "{fault}"
    );

    let mut later = Barred::default();
    assert!(Unchecked::of(&device, &plans, &mut later).is_none());
    assert_eq!(later.fault(), Some(fault));
}

/// With no slack, so that the decoder's own checks have room to spare.
fn assert_no_alarm(device: &Device, name: &str, plan: &Plan) {
    let (kernels, start) = (load(device, plan), Instant::now());
    let checks = UnitCheck::all(&plan.resources.catalog);
    let alarms = checks
        .iter()
        .filter_map(|it| it.run(device, &kernels, 1.0).unwrap());
    assert_eq!(Vec::from_iter(alarms), [""; 0], "{name}");
    println!("{name}: {} checks in {:.2?}", checks.len(), start.elapsed());
}

#[test]
fn every_kind_of_product_and_attention_has_a_case_that_its_twin_passes() {
    // The chunked delta rule has no twin of its own.
    let barred = Barred(vec![(Family::Delta, String::new())]);
    for name in [
        "gpt_oss",
        "gemma4",
        "qwen3_5_moe",
        "gguf/low-bits/low-bits-IQ4_XS.gguf",
    ] {
        assert_no_alarm(&Device::cpu(), name, &tiny(name, &barred)[0]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_right_kernel_of_a_benchmark_shape_raises_an_alarm() {
    let (device, target) = gpu();
    let bounds = Bounds {
        batch: 64,
        step_tokens: 2048,
        shortest_context: 2048,
        ..Bounds::widest(4096)
    };
    for name in Config::SHAPES {
        let config = Config::shape(name).unwrap();
        let plain = Source::Random(&config);
        for source in [plain, Source::Quantized(&plain, Quantization::Q4_0)] {
            assert_no_alarm(&device, name, &plan(source, target, bounds)[0]);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn no_right_kernel_of_a_tiny_model_raises_an_alarm() {
    let (device, target) = gpu();
    // Weights in f32, f16 and FP8, and in mixes of GGUF's types.
    for name in [
        "llama3",
        "sliding",
        "granitemoe",
        "qwen3_fp8",
        "gguf/mixed/mixed-Q8_0.gguf",
        "gguf/low-bits/low-bits-IQ4_XS.gguf",
        "gguf/low-bits-moe/low-bits-moe-IQ4_XS.gguf",
    ] {
        let checkpoint = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
        assert_no_alarm(
            &device,
            name,
            &plan((&checkpoint).into(), target, Bounds::widest(64))[0],
        );
    }
}
