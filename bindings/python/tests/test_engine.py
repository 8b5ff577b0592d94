"""`Engine`'s calls, on steps that can be replayed."""

import gc
import threading
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import hipgraph


def network(device):
    layers = [torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16), torch.nn.Dropout()]
    return torch.nn.Sequential(*layers).to(device).eval()


def test_a_step_is_eager_then_captured_then_replayed(engine, device):
    model, inputs = network(device), torch.randn(40, 2, 8, device=device)
    results = [engine.step("decode", model, x) for x in inputs]
    assert torch.equal(torch.stack(results), torch.stack([model(x) for x in inputs]))
    stats = engine.stats()
    assert (stats.captures, stats.replays, stats.checks) == (1, 39, 2)
    assert (stats.eager, stats.entries) == ({"warm_up": 1}, 1)


def test_a_step_with_state_runs_exactly_once_and_its_results_last(engine, device):
    count = torch.zeros((), device=device)
    results = [engine.step(0, lambda: count.add_(1)) for _ in range(30)]
    assert [int(it) for it in results] == [*range(1, 31)]
    assert engine.stats().replays == 29


@dataclass
class Output:
    logits: torch.Tensor
    label: str


def test_arguments_and_results_keep_their_structure(engine, device):
    def step(pair, scale, *, bias):
        return {"sum": (pair[0] + pair[1] * scale, None, 7), "out": Output(bias["b"] * 2, "x")}

    for _ in range(5):
        a, b, c = (torch.randn(3, device=device) for _ in range(3))
        got, expected = (
            engine.step(0, step, [a, b], 0.5, bias={"b": c}),
            step([a, b], 0.5, bias={"b": c}),
        )
        assert torch.equal(got["sum"][0], expected["sum"][0]) and got["sum"][1:] == (None, 7)
        assert torch.equal(got["out"].logits, c * 2) and got["out"].label == "x"
    assert engine.stats().replays == 4


def test_an_argument_that_the_step_writes_is_written(engine, device):
    rows = torch.zeros(6, 4, device=device)
    for column in [0, 1, 2, 3, 0, 0]:
        engine.step(0, lambda x: x.add_(1), rows[:, column])
    assert rows[5].tolist() == [3, 1, 1, 1] and engine.stats().replays == 5


def test_an_expanded_or_empty_argument_is_copied(engine, device):
    for value in range(5):
        x, empty = torch.full((1,), value, device=device).expand(4), torch.ones(0, device=device)
        assert engine.step(0, lambda x, y: x.sum() + y.sum(), x, empty) == 4 * value
    assert engine.stats().replays == 4


def test_arguments_that_share_memory_see_each_others_writes(engine, device):
    state = torch.zeros(2, device=device)

    def with_state(x):
        state.add_(1)
        return x * 1

    assert [engine.step(0, with_state, state)[0].item() for _ in range(5)] == [1, 2, 3, 4, 5]
    x = torch.zeros(2, device=device)
    results = [engine.step(1, lambda a, b: a.add_(1) + b, x, x)[0].item() for _ in range(5)]
    assert results == [2, 4, 6, 8, 10] and engine.stats().replays == 8


def test_a_callable_may_be_made_anew_for_each_step(engine, device):
    model, x = network(device), torch.randn(8, device=device)
    for _ in range(5):
        for bucket, step in enumerate([lambda: model(x), partial(model, x), x.exp]):
            assert torch.equal(engine.step(bucket, step), step())
        assert torch.equal(engine.step(3, model.forward, x), model(x))
    assert engine.stats().captures == 4


def test_state_that_the_step_does_not_name_may_change(engine, device):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.texts, self.position = network(device), [], 0

        def decode(self, x):
            return self.model(x)

    decoder = Decoder()
    for _ in range(10):
        decoder.latest = engine.step(0, decoder.decode, torch.randn(8, device=device))
        decoder.position += 1
        decoder.texts.append("more")
    assert (engine.stats().captures, engine.stats().replays) == (1, 9)


def test_a_recurrent_layer_takes_its_state_as_an_argument(engine, device):
    model, inputs = torch.nn.LSTM(4, 4).to(device).eval(), torch.randn(8, 1, 1, 4, device=device)
    state = expected = model(inputs[0])[1]
    for x in inputs:
        state, expected = engine.step(0, model, x, state)[1], model(x, expected)[1]
    assert_close(state, expected)
    assert engine.stats().replays == 7


def test_weights_may_change_in_place(engine, device):
    model, x = network(device), torch.randn(8, device=device)
    for _ in range(5):
        model.load_state_dict(network(device).state_dict())
        assert torch.equal(engine.step(0, model, x), model(x))
    assert engine.stats().captures == 1


def test_inference_mode_is_replayed_and_its_reads_are_found(engine, device, one_warning):
    model = network(device)

    def reads(x):
        return x * x.sum().item()  # <-

    with torch.inference_mode():
        for x in torch.randn(5, 2, 8, device=device):
            assert_close(engine.step(0, model, x), model(x))
        assert engine.stats().replays == 4
        with one_warning("`item` reads"):
            for x in torch.randn(5, 8, device=device):
                assert torch.equal(engine.step(1, reads, x), reads(x))


def test_what_a_first_step_sets_up_costs_one_more_eager_step(engine, device):
    tables = {}

    def step(x):
        if not tables:
            tables["squares"] = torch.arange(int(x.max()) + 4, device=device) ** 2
        return tables["squares"][x]

    results = [engine.step(0, step, torch.tensor([i], device=device)).item() for i in range(4)]
    assert results == [0, 1, 4, 9]
    assert (engine.stats().eager, engine.stats().replays) == ({"warm_up": 2}, 2)


def test_capture_runs_nothing_and_replay_takes_new_arguments(engine, device):
    total, x = torch.zeros(2, device=device), torch.ones(2, device=device)
    engine.capture(0, total.add_, x)
    assert total.tolist() == [0, 0] and engine.stats().captures == 1
    assert engine.replay(0).tolist() == [1, 1]
    x.fill_(2)
    assert engine.replay(0).tolist() == [3, 3]
    assert engine.replay(0, x * 5).tolist() == [13, 13]
    assert engine.stats().replays == 3


def test_check_runs_nothing_and_names_what_differs(engine, device):
    total, scale = torch.zeros(2, device=device), [1]

    def step():
        total.add_(scale[0])

    engine.capture(0, step)
    engine.check(0, step)
    scale[0] = 2
    with pytest.raises(
        hipgraph.Mismatch, match=r"test_engine.py:\d+: .*`scale\[0\]` was 1, then 2"
    ):
        engine.check(0, step)
    assert total.tolist() == [0, 0]


def test_invalidate_forgets_one_bucket_or_all(engine, device):
    x = torch.ones(2, device=device)
    for bucket in range(3):
        engine.capture(bucket, x.exp)
    assert engine.to_dot(1).startswith("digraph")
    assert (engine.invalidate(1), engine.invalidate(1), engine.stats().entries) == (True, False, 2)
    for call in (engine.replay, engine.to_dot, lambda bucket: engine.check(bucket, x.exp)):
        with pytest.raises(hipgraph.NotCaptured, match="bucket 1"):
            call(1)
    assert engine.invalidate() and (engine.stats().entries, engine.stats().bytes) == (0, 0)


def test_the_least_recently_used_graph_goes_with_what_it_pinned(device):
    engine, storages = hipgraph.Engine(max_entries=2), []
    for bucket in range(4):
        weight = torch.ones(4, device=device)
        storages.append(weakref.ref(weight.untyped_storage()))
        engine.capture(bucket, weight.exp)
        engine.replay(0)
    del weight
    assert [it() is not None for it in storages] == [True, False, False, True]
    assert engine.stats().evictions == 2


def test_graphs_keep_within_max_bytes(device, one_warning):
    limit, x = 50 << 20, torch.ones(5 << 20, device=device)
    engine = hipgraph.Engine(max_bytes=limit)
    for bucket in [0, 0, 1, 1, 2, 2, 3, 3]:
        assert engine.step(bucket, x.neg)[0] == -1
        assert engine.stats().bytes <= limit
    assert (engine.stats().entries, engine.stats().evictions) == (2, 2)
    with one_warning("raise `max_bytes`"):
        for _ in range(4):
            assert engine.step("large", x.repeat, 3).shape == (15 << 20,)  # <-
    assert engine.stats().eager["over_budget"] == 3


def test_a_cycle_longer_than_the_cache_replays_some_buckets(device):
    engine, x = hipgraph.Engine(max_entries=2), torch.ones(2, device=device)
    for bucket in [*range(7)] * 6:
        assert engine.step(bucket, x.mul, bucket)[0] == bucket
    stats = engine.stats()
    assert stats.entries == 2 and stats.replays >= 6 and stats.eager["overflow"] >= 15


def test_a_dropped_engine_lets_go_of_its_model(device):
    class Owner:
        def __init__(self):
            self.engine, self.model = hipgraph.Engine(), network(device)

        def step(self, x):
            return self.model(x), self

    owner = Owner()
    for _ in range(3):
        owner.engine.step(0, owner.step, torch.ones(8, device=device))
    assert owner.engine.stats().replays == 2
    weight = weakref.ref(owner.model[0].weight.untyped_storage())
    del owner
    gc.collect()
    assert weight() is None


def test_an_inner_step_becomes_part_of_the_outer_graph(engine, device):
    inner = hipgraph.Engine()
    for x in torch.randn(5, 2, device=device):
        assert torch.equal(
            engine.step(0, lambda x: inner.step(0, torch.exp, x) + 1, x), x.exp() + 1
        )
    assert (engine.stats().replays, inner.stats().replays) == (4, 0)
    with pytest.raises(hipgraph.Error, match="inside a step"):
        engine.step(1, lambda: engine.invalidate())


def test_threads_share_a_bucket(engine, device):
    weight, wrong = torch.randn(8, 8, device=device), []

    def work():
        for x in torch.randn(30, 1, 8, device=device):
            wrong.append(not torch.equal(engine.step(0, torch.mm, x.clone(), weight), x @ weight))

    threads = [threading.Thread(target=work) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert wrong == [False] * 90 and engine.stats().replays == 89


@pytest.mark.parametrize("engines_device", [None, "cpu"])
def test_cpu_tensors_run_eagerly(engines_device):
    engine, count = hipgraph.Engine(engines_device), torch.zeros(())
    assert [int(engine.step(0, count.add_, 1).item()) for _ in range(20)] == [*range(1, 21)]
    engine.capture(1, count.add_, 1)
    engine.check(1, count.add_, 1)
    assert engine.replay(1) == 21
    assert engine.stats() == hipgraph.Stats(eager={"cpu": 21})


def test_bad_arguments_are_refused(engine):
    for limits in ({"max_entries": 0}, {"max_bytes": -1}, {"max_bytes": 1 << 70}):
        with pytest.raises(ValueError, match=next(iter(limits))):
            hipgraph.Engine(**limits)
    with pytest.raises(TypeError, match="must be callable"):
        engine.step(0, 5)
    with pytest.raises(TypeError, match="unhashable"):
        engine.step([], print)


def test_benchmark_compares_results_and_reports_rates(device):
    count = torch.zeros((), device=device)
    report = hipgraph.benchmark(count.add_, 1, steps=5, reset=count.zero_, rounds=2)
    assert report.eager.slowest <= report.eager.median <= report.eager.fastest
    assert report.ratio == report.replay.median / report.eager.median
    assert report.stats.replays == 19 and "tokens/s" in str(report)
    with pytest.raises(hipgraph.Mismatch, match="reset"):
        hipgraph.benchmark(count.add_, 1, steps=5)
    with pytest.raises(ValueError, match="at least 1"):
        hipgraph.benchmark(count.add_, 1, steps=0)
