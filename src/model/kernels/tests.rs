//! Runs every case of [`checks`] on a GPU. Those tests fail without one:
//! `HIPGRAPH_TEST_BACKEND=hip cargo test --lib -- --ignored`.

use super::Target;
use super::checks::{
    self,
    rig::{Card, Case},
};
use crate::{Backend, Device};

/// Makes a test of each group of cases.
macro_rules! on_a_gpu {
    ($($test:ident: $module:ident::$group:ident,)+) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $test() {
            super::run(super::checks::$module::$group);
        }
    )+};
}

mod coverage;
mod delta;
mod experts;
mod packed;

mod attending {
    on_a_gpu! {
        attention_matches_its_twin: attending::plain,
        flash_attention_matches_its_twin_on_prompts: attending::flash_prompts,
        flash_attention_matches_its_twin_on_decode_rows: attending::flash_decode_rows,
        every_kernel_gates_its_output: attending::gated,
        every_kernel_keeps_to_its_window_and_counts_its_sinks: attending::windows_and_sinks,
    }
}

mod drafts {
    on_a_gpu! {
        ngram_matches_its_twin: drafts::ngrams,
        accept_matches_its_twin: drafts::acceptance,
        join_matches_its_twin: drafts::joins,
        embed_matches_its_twin_on_the_rows_of_a_round: drafts::embeddings,
    }
}

mod products {
    on_a_gpu! {
        gemv_matches_its_twin: products::gemv,
        the_plain_batched_product_matches_its_twin: products::plain_batches,
        the_product_on_matrix_units_matches_its_twin: products::gemm,
        matmul_matches_its_twin: products::matmul,
    }
}

mod rowwise {
    on_a_gpu! {
        rotate_matches_its_twin: rowwise::rotations,
        add_norm_matches_its_twin: rowwise::add_norms,
        gate_matches_its_twin: rowwise::gates,
        gather_matches_its_twin: rowwise::gathers,
        embed_matches_its_twin: rowwise::embeddings,
        randomise_matches_its_twin: rowwise::random_weights,
        fold_and_cap_match_their_twins: rowwise::fold_and_cap,
    }
}

mod sampling {
    on_a_gpu! {
        cutoff_and_pick_match_their_twins: sampling::cutoff_and_pick,
        top_logprobs_matches_its_twin: sampling::likeliest_tokens,
    }
}

/// A GPU of the back end that `HIPGRAPH_TEST_BACKEND` names, or else the best.
pub(crate) fn gpu() -> (Device, Target) {
    let device = match std::env::var("HIPGRAPH_TEST_BACKEND") {
        Ok(name) => {
            let backend = Backend::ALL.iter().find(|it| it.to_string() == name);
            let backend = *backend.expect("HIPGRAPH_TEST_BACKEND is cpu, cuda or hip");
            (backend.strongest_device()).and_then(|ordinal| Device::open(backend, ordinal))
        }
        Err(_) => Device::best(),
    };
    let device = device.unwrap_or_else(|error| panic!("{error}"));
    assert_ne!(device.info().backend, Backend::Cpu, "this test needs a GPU");
    let target = Target::new(&device.info().arch, device.info().wave_size, 1);
    (device, target)
}

fn run(group: fn(&Card, &mut Vec<Case>)) {
    let (device, mut cases) = (gpu().0, Vec::new());
    let mut card = Card::new(&device.info().arch, device.info().wave_size);
    // Hopper can run the tilings of the other NVIDIA cards too.
    card.other = (device.info().arch == "sm_90").then(|| Target::new("sm_80", 32, 1));
    group(&card, &mut cases);
    for case in cases {
        case.run(&device).unwrap();
    }
}
