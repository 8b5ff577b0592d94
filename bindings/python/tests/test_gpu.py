"""What only a real GPU has: streams, its allocator, the host's memory and compiled kernels."""

import gc
import itertools

import pytest
import torch
from hiding import hidden

import hipgraph

pytestmark = pytest.mark.gpu


def memory():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def test_pytorch_counts_a_graphs_memory_and_gets_it_back(device):
    x = torch.ones(16 << 20, device=device)
    hipgraph.Engine().step(0, x.neg)  # BLAS keeps a workspace for each new stream.
    before, engine = memory(), hipgraph.Engine()
    for _ in range(40):
        engine.step(0, lambda: (x * 2).sum())
    assert memory()[1] - before[1] == engine.stats().bytes >= x.nbytes
    del engine
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


def test_steps_are_ordered_with_each_callers_stream(engine, device):
    streams, results = [torch.cuda.Stream(), torch.cuda.current_stream()], []
    for number in range(20):
        with torch.cuda.stream(streams[number % 2]):
            x = torch.zeros(1 << 22, device=device)
            torch.cuda._sleep(2_000_000)
            results.append(engine.step(0, lambda x: (x * 2).max(), x.add_(number)) + 1)
    torch.cuda.synchronize()
    assert [it.item() for it in results] == [2 * number + 1 for number in range(20)]


def test_a_step_may_fork_but_not_leave_its_stream(engine, device, one_warning):
    side, x = torch.cuda.Stream(), torch.zeros(4, device=device)

    def forks():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        torch.cuda.current_stream().wait_stream(side)

    def leaves():
        with torch.cuda.stream(side):
            x.add_(1)  # <-

    for _ in range(6):
        engine.step(0, forks)
    with one_warning("does not wait for the step"):
        for _ in range(6):
            torch.cuda.synchronize()
            engine.step(1, leaves)
    torch.cuda.synchronize()
    assert x[0] == 12 and engine.stats().replays == 5


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: torch.cuda.synchronize(),  # <-
        lambda x: torch.cuda.current_stream().synchronize(),  # <-
        lambda x: str(x),  # <-
        lambda x: x.cpu(),  # <-
        lambda x: x.tolist(),  # <-
    ],
)
def test_a_wait_leaves_pytorch_and_the_engine_usable(engine, device, one_warning, wait):
    x = torch.zeros(4, device=device)
    with one_warning("runs eagerly"):
        for _ in range(12):
            engine.step(0, lambda: wait(x.add_(1)))
    assert [engine.step(1, x.add_, 1)[0].item() for _ in range(4)] == [13, 14, 15, 16]
    assert engine.stats().replays == 3 and torch.randn(2, device=device).isfinite().all()


def test_small_constants_from_the_host_are_replayed(engine, device):
    def step(x):
        y = x[:, [2, 0]] * torch.tensor([[1.5, 2.0], [3.0, 4.0]]).t().to(device)
        y[y > 1] = 7
        y[0, 0] = 5
        return y + torch.tensor(0.25, device=device)

    for x in torch.randn(6, 2, 3, device=device):
        assert torch.equal(engine.step(0, step, x), step(x))
    assert engine.stats().replays == 5


def test_a_large_upload_is_eager(engine, device, one_warning):
    host = torch.zeros(1000)
    with one_warning("from the CPU"):
        for number in range(8):
            host.fill_(number)
            assert engine.step(0, lambda: host.to(device)).sum() == 1000 * number  # <-


def test_autocast_casts_the_weights_at_each_replay(engine, device, one_warning):
    model, x = torch.nn.Linear(8, 8).to(device), torch.ones(1, 8, device=device)
    for _ in range(5):
        model.weight.normal_()
        with torch.autocast("cuda"):
            assert torch.equal(model(x), engine.step(0, model, x))
    assert engine.stats().replays == 4
    with one_warning("autocast", marked=False):
        assert torch.equal(engine.step(0, model, x), model(x))


def test_a_graph_outlives_pytorchs_blas_workspaces(engine, device):
    a, b = torch.randn(16, 1 << 16, device=device), torch.randn(1 << 16, 16, device=device)
    expected = [engine.step(0, a.mm, b) for _ in range(3)][-1]
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    mine = engine.step(1, torch.ones, 8 << 20, device=device)
    assert torch.equal(engine.step(0, a.mm, b), expected) and mine.min() == mine.max() == 1


def test_running_out_of_memory(engine, device, one_warning):
    x = torch.ones(64 << 20, device=device)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            engine.step(0, lambda: x.repeat(1 << 12))

    def fits_only_eagerly():
        x.add_(1)
        return x.repeat(1 << 12 if torch.cuda.is_current_stream_capturing() else 1).max()  # <-

    with one_warning("too little memory"):
        assert [engine.step(1, fits_only_eagerly).item() for _ in range(4)] == [2, 3, 4, 5]
    assert [engine.step(2, x.max).item() for _ in range(4)] == [5] * 4
    assert engine.stats().replays == 3


def test_a_ruined_stream_is_replaced(engine, device, one_warning, monkeypatch):
    """A failed capture does that on HIP."""

    def ruin(_queue_graph):
        monkeypatch.undo()
        raise hipgraph._native.StreamStuck("ruined")

    x = torch.zeros(1, device=device)
    assert [engine.step(bucket, x.add_, 1).item() for bucket in (0, 0, 1)] == [1, 2, 3]
    monkeypatch.setattr(engine._gpu, "launch", ruin)
    with one_warning("ruined", marked=False):
        assert engine.step(1, x.add_, 1) == 4
    assert [engine.step(bucket, x.add_, 1).item() for bucket in [0, 1] * 7] == [*range(5, 19)]
    assert engine.stats().entries == 2


def test_another_allocator_is_eager(device, one_warning, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with one_warning("backend:native"):
        engine = hipgraph.Engine()  # <-
    assert engine.step(0, torch.ones(1, device=device).neg) == -1
    assert engine.stats().eager == {"unavailable": 1}


def test_a_step_may_replay_pytorchs_own_graph(engine, device, one_warning):
    x, graph = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    with one_warning("the capture failed", marked=False):
        for _ in range(6):
            engine.step(0, lambda: (graph.replay(), x * 1))
    assert x == 6


def test_an_engine_may_be_dropped_inside_pytorchs_own_capture(device):
    x, graph, engines = torch.ones(4, device=device), torch.cuda.CUDAGraph(), [hipgraph.Engine()]
    engines[0].capture(0, x.neg)
    with torch.cuda.graph(graph):
        y = engines[0].step(0, x.neg)
        engines.clear()
    x.fill_(3)
    graph.replay()
    assert y[0] == -3


def test_a_compiled_step_is_replayed_and_watched(engine, device, one_warning):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to(device)
    compiled = torch.compile(lambda x: model(x).sin())
    for x in torch.randn(25, 2, 8, device=device):
        assert torch.equal(engine.step(0, compiled, x), compiled(x))
    assert engine.stats().replays >= 23
    model[1].weight = torch.nn.Parameter(torch.randn(8, device=device))
    with one_warning("was replaced", marked=False):
        assert all(torch.equal(engine.step(0, compiled, x), compiled(x)) for _ in range(8))


def test_a_triton_kernels_arguments_are_written_and_compared(engine, device, one_warning):
    import triton  # Only PyTorch's GPU builds bring it.
    import triton.language as tl

    @triton.jit(do_not_specialize=["term"])
    def add(pointer, term):
        tl.store(pointer, tl.load(pointer) + term)

    x, terms = torch.zeros(1, device=device), hidden(itertools.count())
    for _ in range(6):
        engine.step(0, lambda x: add[(1,)](x, 2) and None, x)
    assert x == 12 and engine.stats().replays == 5
    with one_warning("`add`", marked=False):
        for _ in range(6):
            engine.step(1, lambda: add[(1,)](x, next(terms())) and None)
    assert x == 12 + sum(range(6))
