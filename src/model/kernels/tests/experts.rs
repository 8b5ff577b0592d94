//! The router's twin.

use crate::model::kernels::checks::experts::ROUTER;
use crate::model::kernels::choose::{Router, Weighing};

#[test]
fn the_twin_takes_the_largest_logits_and_the_earlier_of_a_tie() {
    let logits = [0.0, 2f32.ln(), -1.0, 0.0, f32::NEG_INFINITY, 0.0];
    let all = Router {
        weighing: Weighing::SoftmaxOfAll,
        ..ROUTER
    };
    for (router, total) in [(ROUTER, 4.0), (all, 5.0 + (-1f32).exp())] {
        let choices = router.choose(&logits, Some(&[1.0, 1.0, 1.0, 3.0, 1.0, 1.0]));
        for (choice, (expert, share)) in choices.iter().zip([(1, 2.0), (0, 1.0), (3, 3.0)]) {
            assert!(
                choice.0 == expert && (choice.1 - share / total).abs() < 1e-5,
                "{choices:?}"
            );
        }
    }
}

on_a_gpu! {
    route_matches_its_twin: routing::routes,
    the_experts_of_one_row_match_their_twin: experts::one_row,
    the_experts_of_a_batch_match_their_twin: experts::batches,
    the_experts_of_a_prompt_match_their_twin: experts::prompts,
}
