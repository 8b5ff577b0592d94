//! Plans that give BLAS only some products, and the timing that chooses those.

use std::time::Instant;

use super::choice::Timing;
use crate::model::execute::blas::Blas;
use crate::model::execute::{Loader, Model, Source};
use crate::model::kernels::{Target, gpu};
use crate::model::layers::{Bounds, Contest, Gemm, Launch, Operand, Plan, Scratch, Share};
use crate::model::{Checkpoint, Config, DecoderOptions, Speculation};
use crate::{Device, DeviceOptions};

fn plan_for_an_mi300(name: &str, ranks: usize) -> (Share, Plan) {
    let config = Checkpoint::open(format!("tests/fixtures/{name}")).unwrap();
    let share = Source::Random(config.config())
        .share(0, ranks, false)
        .unwrap();
    let target = Target::new("gfx942", 64, 304);
    let plan = Plan::new(&share, target, Bounds::widest(64), true);
    (share, plan)
}

fn blas_shapes(plan: &Plan) -> Vec<Gemm> {
    Vec::from_iter(plan.contests().iter().map(|it| it.gemm))
}

#[test]
fn any_choice_of_products_fits_the_kernels_and_scratch_that_were_loaded() {
    for name in ["qwen2", "gemma4_text", "qwen3_moe", "qwen3_5_moe"] {
        let (share, mut plan) = plan_for_an_mi300(name, 1);
        let loaded = (plan.resources.catalog.len(), plan.resources.scratch.clone());
        let (all, whole) = (blas_shapes(&plan), plan.blas_parts.clone());
        assert!(all.len() > 30, "{name}");
        for (first, step) in [(0, 2), (1, 2), (1, 3), (all.len(), 1), (0, 1)] {
            let chosen = Vec::from_iter(all[first..].iter().copied().step_by(step));
            plan.limit_blas_to(&share, &chosen);
            assert_eq!(blas_shapes(&plan), chosen, "{name}");
            assert_eq!(plan.resources.catalog.len(), loaded.0, "{name}");
            assert_eq!(plan.resources.scratch, loaded.1, "{name}");
        }
        assert_eq!(plan.blas_parts, whole, "{name}");
    }
}

#[test]
fn ranks_with_and_without_blas_route_alike_and_make_the_same_collectives() {
    let routes_by_blas = |plan: &Plan| {
        plan.blas_parts.values().flatten().any(|launch| {
            let Launch::Blas(_, [.., Operand::Scratch(output)]) = launch else {
                return false;
            };
            let output = &plan.resources.scratch[*output];
            matches!(output, Scratch::Buffer { label, .. } if *label == "router logits")
        })
    };
    assert!(routes_by_blas(&plan_for_an_mi300("qwen3_moe", 1).1));
    let plan = plan_for_an_mi300("qwen3_moe", 2).1;
    assert!(!routes_by_blas(&plan));

    let collectives = |launches: &[Launch]| {
        let is_collective =
            |it: &&Launch| matches!(it, Launch::AllReduce(_) | Launch::AllGather(_));
        Vec::from_iter(launches.iter().filter(is_collective).cloned())
    };
    assert!(!plan.blas_parts.is_empty());
    for (part, launches) in &plan.blas_parts {
        assert_eq!(collectives(launches), collectives(&plan.parts[part]));
    }
}

#[test]
#[ignore = "needs a GPU with rocBLAS or cuBLAS"]
fn timing_finds_the_faster_leaves_the_scratch_alone_and_is_remembered() {
    let (cache, info) = (tempfile::tempdir().unwrap(), gpu().0.info().clone());
    let device_options = DeviceOptions {
        kernel_cache: Some(cache.path().into()),
        ..DeviceOptions::default()
    };
    let device = Device::open_with(info.backend, info.ordinal, &device_options).unwrap();
    let config = Config::shape("llama-3.2-1b").unwrap();
    let options = DecoderOptions {
        speculate: Speculation::Off,
        max_batch: 128,
        max_context_tokens: 256,
        max_step_tokens: Some(2048),
        ..DecoderOptions::default()
    };
    let loader = Loader {
        device: &device,
        source: Source::Random(&config),
        rank: 0,
        ranks: 1,
        options: &options,
        progress: &|_| Ok(()),
    };
    let mut executor = loader.load(6 << 30).unwrap();
    let (stream, state) = (executor.engine.stream(), &executor.state);
    let (model, share) = (
        &mut executor.models[0],
        loader.source.share(0, 1, false).unwrap(),
    );
    let target = Target::new(&info.arch, info.wave_size, info.multiprocessors);
    let contests = Plan::new(&share, target, model.plan.bounds, true).contests();
    let all = Vec::from_iter(contests.iter().map(|it| it.gemm));

    // On AMD, loading has made the choice already.
    let give_blas_everything = |model: &mut Model| {
        model.blas = Blas::open(stream, share.needs.sizes, target).unwrap();
        model.plan.limit_blas_to(&share, &all);
    };
    let [chosen, again] = ["first", "second"].map(|start| {
        give_blas_everything(model);
        let begun = Instant::now();
        model.keep_faster_products(stream, state, &share).unwrap();
        println!("the {start} choice took {:?}", begun.elapsed());
        blas_shapes(&model.plan)
    });
    assert_eq!(chosen, again);

    give_blas_everything(model);
    let mut own_times = Vec::new();
    for contest @ Contest { gemm, .. } in &contests {
        let Timing { own, blas, .. } = model.time(stream, state, contest).unwrap();
        let is_chosen = chosen.contains(gemm);
        println!("{gemm:?}: ours {own:.1?}, BLAS {blas:.1?}, chosen: {is_chosen}");
        let [kept, other] = if is_chosen { [blas, own] } else { [own, blas] };
        assert!(gemm.rows > 128 || kept < other * 3 / 2);
        own_times.push(own);
    }
    // With no live rows, our kernel would take as little time at every size.
    own_times.sort();
    assert!(own_times[own_times.len() - 1] > 8 * own_times[0]);
    for scratch in &model.scratch {
        let bytes = stream.read(scratch).unwrap().wait().unwrap();
        assert!(bytes.iter().all(|it| *it == 0), "{scratch:?}");
    }
}
