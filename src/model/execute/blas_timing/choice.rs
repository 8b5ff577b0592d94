//! Chooses between BLAS and the decoder's own kernel for each shape, within a budget of time.

use std::time::Duration;

use crate::model::layers::Gemm;
use crate::{Memo, Result};

/// The device's time that one load may spend on timings. The last shape can run over.
const BUDGET: Duration = Duration::from_secs(2);
const BLAS: &str = "blas";
const OWN: &str = "own";

#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    /// Of one product.
    pub own: Duration,
    pub blas: Duration,
    /// What finding those out took.
    pub cost: Duration,
}

/// The shapes that BLAS should take. `time` is given a place in `shapes`, and is called only for those
/// whose memo is blank.
///
/// The smallest products come first, so that a slow card still times some. One that the budget does
/// not reach follows the nearest that is settled. Either way the choice is kept, since the two sides
/// round differently and every start should give the same numbers.
pub(super) fn choose(
    shapes: &[(Gemm, Memo)],
    mut time: impl FnMut(usize) -> Result<Timing>,
) -> Result<Vec<Gemm>> {
    let mut in_order = Vec::from_iter(shapes.iter().enumerate());
    in_order.sort_by_key(|(_, (it, _))| it.rows * it.outputs * it.columns);
    let (mut settled, mut spent) = (Vec::new(), Duration::ZERO);
    for (place, (gemm, memo)) in in_order {
        let recall = || memo.recall().map(|answer| answer == BLAS);
        let to_blas = match recall() {
            Some(known) => known,
            None if spent < BUDGET => {
                let timing = time(place)?;
                tracing::debug!(?gemm, ?timing, "timed BLAS against the decoder's kernel");
                spent += timing.cost;
                timing.blas < timing.own
            }
            None => nearest(*gemm, &settled),
        };
        // Another process, such as another rank, may have chosen meanwhile.
        let to_blas = recall().unwrap_or_else(|| {
            memo.keep(if to_blas { BLAS } else { OWN });
            to_blas
        });
        settled.push((*gemm, to_blas));
    }
    let chosen = settled.into_iter().filter(|(_, to_blas)| *to_blas);
    Ok(chosen.map(|(gemm, _)| gemm).collect())
}

/// The choice for the same matrix with the most rows, or else for the largest product with the same
/// type of result. With neither, BLAS has not shown that it is faster.
fn nearest(gemm: Gemm, settled: &[(Gemm, bool)]) -> bool {
    let alike = (settled.iter()).filter(|(it, _)| it.output_type == gemm.output_type);
    let best = alike.max_by_key(|(it, _)| (it.outputs, it.columns) == (gemm.outputs, gemm.columns));
    best.is_some_and(|(_, to_blas)| *to_blas)
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::model::quant::DType::{self, Bf16, F32};
    use crate::{Backend, Device, DeviceOptions};

    fn gemm(rows: usize, outputs: usize, output_type: DType) -> Gemm {
        Gemm {
            rows,
            outputs,
            columns: 64,
            output_type,
        }
    }

    fn with_memos(cache: &TempDir, gemms: &[Gemm]) -> Vec<(Gemm, Memo)> {
        let options = DeviceOptions {
            kernel_cache: Some(cache.path().into()),
            ..DeviceOptions::default()
        };
        let device = Device::open_with(Backend::Cpu, 0, &options).unwrap();
        Vec::from_iter((gemms.iter()).map(|it| (*it, device.memo(&format!("{it:?}"), &[]))))
    }

    fn timing(blas_wins: bool, cost: Duration) -> Result<Timing> {
        let [own, blas] = [2, if blas_wins { 1 } else { 3 }].map(Duration::from_millis);
        Ok(Timing { own, blas, cost })
    }

    #[test]
    fn each_shape_goes_to_the_faster_and_only_the_first_start_times_it() {
        let cache = tempfile::tempdir().unwrap();
        let gemms = [
            gemm(512, 64, Bf16),
            gemm(128, 64, Bf16),
            gemm(512, 64, F32),
            gemm(128, 64, F32),
        ];
        let shapes = with_memos(&cache, &gemms);
        let first = choose(&shapes, |at| timing(at == 0 || at == 3, Duration::ZERO));
        assert_eq!(first.unwrap(), [gemms[3], gemms[0]]);
        let second = choose(&shapes, |_| panic!("it was timed again"));
        assert_eq!(second.unwrap(), [gemms[3], gemms[0]]);
    }

    #[test]
    fn past_the_budget_a_shape_follows_the_nearest_for_good() {
        let cache = tempfile::tempdir().unwrap();
        let gemms = [
            // Like the second, and not the third, which is larger.
            gemm(1024, 64, F32),
            gemm(128, 64, F32),
            gemm(128, 128, F32),
            gemm(256, 128, F32),
            // Like the first, which is the largest before it.
            gemm(128, 4096, F32),
            // Like none.
            gemm(1024, 128, Bf16),
        ];
        let (shapes, mut timed) = (with_memos(&cache, &gemms), Vec::new());
        let chosen = choose(&shapes, |at| {
            timed.push(at);
            timing(at == 1, BUDGET / 2)
        });
        let expected = [1, 0, 4].map(|at| gemms[at]);
        assert_eq!((timed, chosen.unwrap()), (vec![1, 2], expected.into()));
        let again = choose(&shapes, |_| panic!("it was timed again"));
        assert_eq!(again.unwrap(), expected);
    }

    #[test]
    fn a_process_takes_the_choice_that_another_made_while_it_was_timing() {
        let cache = tempfile::tempdir().unwrap();
        let shapes = with_memos(&cache, &[gemm(128, 64, F32)]);
        let chosen = choose(&shapes, |_| {
            choose(&shapes, |_| timing(false, Duration::ZERO))?;
            timing(true, Duration::ZERO)
        });
        assert_eq!(chosen.unwrap(), []);
    }
}
