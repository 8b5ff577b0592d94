"""Steps that `torch.cuda.graph` gets wrong, or refuses. Each must give eager's result."""

import itertools
import os
import queue
import random
import signal
import threading
import time
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from hiding import hidden

import hipgraph

SCALE = 1


def warm(engine, step, *args):
    for _ in range(2):
        engine.step(1, step, *args)


def test_a_new_tensor_is_left_alone(engine, device):
    x = torch.ones(1024, device=device)
    y = torch.zeros_like(x)
    warm(engine, lambda: y.copy_(x * 2 + 1))
    mine = [torch.full((1024,), 7.0, device=device) for _ in range(8)]
    y.zero_()
    engine.replay(1)
    assert torch.stack(mine).unique().tolist() == [7] and y[0] == 3


def test_a_dropped_weight_is_kept(engine, device):
    x = torch.ones(1024, device=device)
    y, weights = torch.zeros_like(x), [x * 3]
    warm(engine, lambda: torch.mul(x, weights[0], out=y))
    weights.clear()
    other = torch.full((1024,), 7.0, device=device)
    y.zero_()
    engine.replay(1)
    assert (y[0], other[0]) == (3, 7)


def test_a_weight_that_only_the_trace_sees_is_kept(engine, device):
    weights = hidden([torch.full((1024,), 3.0, device=device)])
    x = torch.ones(1024, device=device)
    for _ in range(3):
        engine.step(1, lambda: x * weights()[0])
    weights().clear()
    other = torch.full((1024,), 7.0, device=device)
    assert (engine.replay(1)[0], other[0]) == (3, 7)


def test_a_growing_cache_grows(engine, device, one_warning):
    x = torch.ones(1, 64, device=device)
    rows = [x.clone()]

    def step():
        rows[0] = torch.cat([rows[0], x])  # <-

    with one_warning("`cat`", "`rows[0]` had shape [2, 64], then [3, 64]", "full size"):
        for _ in range(40):
            engine.step(1, step)
    assert torch.equal(rows[0], x.expand(41, 64))
    assert engine.stats().replays == 0 < engine.stats().eager["growing_cache"]


def test_a_returned_tensor_follows_its_input(engine, device):
    x = torch.ones(8, device=device)
    warm(engine, lambda: x * 2)
    before = engine.replay(1)
    x.fill_(4)
    assert (engine.replay(1)[0], before[0]) == (8, 2)


def test_a_stored_tensor_is_stored_each_time(engine, device, one_warning):
    x, kept = torch.ones(8, device=device), []

    def step():
        kept.append(x * 2)  # <-

    with one_warning("`kept[1]`", "outside the step"):
        warm(engine, step)
    x.fill_(4)
    engine.replay(1)
    assert [it[0].item() for it in kept] == [2, 2, 8]


def test_cat_then_an_unrelated_free(engine, device):
    x, y = torch.ones(64, device=device), torch.zeros(128, device=device)
    junk = [torch.ones(64, device=device) for _ in range(16)]
    engine.step(1, lambda: torch.cat([x, x], out=y))
    torch.cat(junk)
    engine.step(1, lambda: torch.cat([x, x], out=y))
    junk.clear()
    x.fill_(2)
    assert engine.replay(1).sum() == 256


def test_check_passes_an_unchanged_step(engine, device):
    x, y = torch.ones(4, 64, device=device), torch.zeros(4, 128, device=device)
    rows = torch.arange(4, device=device)

    def step():
        y.copy_(torch.cat([x.index_select(0, rows), x.t().t() * x.mean(-1, keepdim=True)], -1))

    warm(engine, step)
    torch.sort(x)
    engine.check(1, step)
    y.zero_()
    engine.replay(1)
    assert y.sum() == 512 and engine.stats().captures == 1


def test_sampling_draws_what_eager_draws(engine, device, one_warning):
    chances = torch.ones(1, 1000, device=device)

    def step():
        return torch.multinomial(chances, 1)  # <-

    expected = [step().item() for _ in range(30)]
    torch.manual_seed(0)
    with one_warning("`multinomial` draws random numbers"):
        assert [engine.step(1, step).item() for _ in range(30)] == expected


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),  # <-
        lambda x: 1 if x.sum() > 20 else 2,  # <-
        lambda x: len(x[x > 2]),  # <-
        lambda x: len(x.nonzero()),  # <-
        lambda x: torch.equal(x, x.flip(0)),  # <-
    ],
)
def test_a_read_is_eager_and_the_engine_stays_usable(engine, device, one_warning, read):
    with one_warning("reads from the GPU", "read it afterwards"):
        for x in torch.arange(8.0, device=device) * torch.arange(10, device=device)[:, None]:
            assert engine.step(1, read, x) == read(x)
    x = torch.ones(8, device=device)
    assert [engine.step(2, x.mul, 2)[0] for _ in range(3)] == [2, 2, 2]
    assert engine.stats().replays == 2


def test_a_position_that_is_an_argument(engine, device, one_warning):
    table = torch.arange(100.0, device=device)

    def step(position):
        return table.narrow(0, position, 1) * 1  # <-

    with one_warning("took 37, then 38", "`args[0]`", "as a tensor"):
        assert [engine.step(1, step, at).item() for at in range(36, 99)] == [*range(36, 99)]


def test_a_counter_inside_the_step(engine, device, one_warning):
    x, count = torch.ones(1, device=device), 0

    def step():
        nonlocal count
        count += 1
        return x * (2 if count > 30 else 1)

    with one_warning("`count` was 1, then 2", marked=False):
        assert [engine.step(1, step).item() for _ in range(40)] == [1] * 30 + [2] * 10


class Slotted:
    __slots__ = ("value",)


def places_for_a_number():
    """Each is a way to read a number, and one to write it."""

    class Plain:
        value = 1

        @property
        def through(self):
            return self.value

    number, plain, space, slotted = 1, Plain(), SimpleNamespace(value=1), Slotted()
    slotted.value, mapping, array, tensor = 1, {"a": [1]}, numpy.ones(1), torch.ones(())

    def set_number(value):
        nonlocal number
        number = value

    yield lambda: number, set_number
    yield lambda: SCALE, lambda value: globals().update(SCALE=value)
    yield lambda: Plain.value, lambda value: setattr(Plain, "value", value)
    yield lambda: plain.through, lambda value: setattr(plain, "value", value)
    yield lambda: space.value, lambda value: setattr(space, "value", value)
    yield lambda: slotted.value, lambda value: setattr(slotted, "value", value)
    yield lambda: mapping["a"][-1], lambda value: mapping["a"].append(value)
    yield lambda: float(array[0]), array.fill
    for settings in (cache(lambda: Plain()), lru_cache(2)(lambda: Plain())):
        settings().value = 1
        yield (
            lambda it=settings: it().value,
            lambda value, it=settings: setattr(it(), "value", value),
        )
    numbered = SimpleNamespace(value0=1)
    yield (
        lambda: getattr(numbered, f"value{len(mapping) - 1}"),
        partial(setattr, numbered, "value0"),
    )
    yield (
        lambda: int(os.getenv("A_NUMBER", "1")),
        lambda value: os.environ.update(A_NUMBER=str(value)),
    )
    variable, local = ContextVar("number"), threading.local()
    variable.set(1)
    local.value = 1
    yield variable.get, variable.set
    yield lambda: local.value, lambda value: setattr(local, "value", value)
    yield pytest.param(lambda: tensor, tensor.fill_, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("read", "write"), [*places_for_a_number()])
def test_a_value_that_changes_once_between_two_checks(engine, device, one_warning, read, write):
    x = torch.ones(1, device=device)

    def step():
        return x * read()  # <-

    assert [engine.step(1, step).item() for _ in range(8)] == [1] * 8
    write(5)
    with one_warning("`mul` took 1"):
        assert [engine.step(1, step).item() for _ in range(8)] == [5] * 8
    write(1)
    assert (engine.stats().captures, engine.stats().replays) == (2, 14)


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: numpy.random.rand()])
def test_pythons_random_numbers_advance(engine, device, one_warning, draw):
    x = torch.ones(1, device=device)

    def run(way):
        random.seed(0)
        numpy.random.seed(0)
        return [way(lambda: x * (2 if draw() < 0.2 else 1)).item() for _ in range(30)]

    with one_warning("random", marked=False):
        assert run(partial(engine.step, 1)) == run(lambda step: step())


def test_a_queue_is_emptied(engine, device, one_warning):
    x, numbers = torch.ones(1, device=device), queue.Queue()
    for number in range(12):
        numbers.put(number // 8)
    with one_warning("numbers.queue", marked=False):
        assert [engine.step(1, lambda: x * numbers.get()) for _ in range(12)] == [0] * 8 + [1] * 4


@pytest.mark.parametrize(
    "count", [itertools.count, lambda: iter(range(99)), lambda: (it for it in range(99))]
)
def test_an_iterator_advances(engine, device, one_warning, count):
    x, numbers = torch.ones(1, device=device), count()
    with one_warning("`numbers`", marked=False):
        results = [engine.step(1, lambda: x * (next(numbers) // 9)).item() for _ in range(30)]
    assert results == [at // 9 for at in range(30)]


def test_a_hidden_value_that_always_changes(engine, device, one_warning):
    x, counter = torch.ones(1, device=device), hidden(itertools.count())

    def step():
        return x * next(counter())  # <-

    with one_warning("`mul` took 1, then 2"):
        assert [engine.step(1, step).item() for _ in range(30)] == [*range(30)]


def test_a_hidden_value_that_changes_late_is_an_error(engine, device):
    x, scale = torch.ones(1, device=device), hidden([1])

    def step():
        return x * scale()[0]

    for _ in range(19):
        engine.step(1, step)
    scale()[0] = 2
    with pytest.raises(hipgraph.Mismatch, match=r"hazards.py:\d+: `mul` took 1, then 2.*stale"):
        engine.step(1, step)
    assert engine.step(1, step) == 2


@pytest.mark.parametrize(
    "replace",
    [
        lambda model, new: setattr(model[0], "weight", torch.nn.Parameter(new)),
        lambda model, new: setattr(model[0].weight, "data", new),
        lambda model, new: model[0].weight.t_(),
        lambda model, new: model.__setitem__(0, torch.nn.Linear(4, 4, device=new.device)),
    ],
)
@pytest.mark.parametrize("call", ["step", "replay"])
def test_a_replaced_weight(engine, device, one_warning, replace, call):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).to(device), torch.ones(4, device=device)

    def step():
        return model(x)  # <-

    for _ in range(5):
        engine.step(1, step)
    replace(model, torch.randn(4, 4, device=device))
    with one_warning("was replaced", "`copy_`"):
        for _ in range(5):
            assert torch.equal(engine.step(1, step) if call == "step" else engine.replay(1), step())
    assert engine.stats().captures == 2


@pytest.mark.parametrize("is_global", [False, True])
def test_a_new_hook_takes_effect(engine, device, one_warning, is_global):
    model, x = torch.nn.ReLU(), torch.ones(1, device=device)
    warm(engine, model, x)
    torch.nn.ReLU().register_forward_hook(print)
    assert engine.step(1, model, x) == 1 and engine.stats().eager == {"warm_up": 1}
    add = (
        torch.nn.modules.module.register_module_forward_hook
        if is_global
        else model.register_forward_hook
    )
    with one_warning("hooks", marked=False), add(lambda *call: call[2] * 2):
        assert [engine.step(1, model, x) for _ in range(4)] == [2] * 4
    assert engine.step(1, model, x) == 1


def test_a_tensor_that_is_rebound_for_each_step(engine, device, one_warning):
    x = torch.ones(1, device=device)
    with one_warning("`x` was replaced", "pass it as an argument"):
        for _ in range(20):
            x = engine.step(1, lambda: x * 2)  # <-  # noqa: B023
    assert x == 2**20


def test_another_function_or_shape_in_one_bucket(engine, device, one_warning):
    x = torch.ones(3, device=device)
    warm(engine, torch.neg, x)
    with one_warning("[3] of torch.float32, then [1]", "its own bucket", marked=False):
        assert engine.step(1, torch.neg, x[:1]).tolist() == [-1]
    warm(engine, torch.neg, x)
    assert engine.step(1, torch.abs, x).tolist() == [1, 1, 1]


def test_a_list_argument_that_the_step_changes(engine, device, one_warning):
    rows = [torch.zeros(1, device=device)]
    with one_warning("a list or dict that it was given", marked=False):
        for _ in range(6):
            engine.step(1, lambda it: it.append(it.pop() + 1), rows)
    assert rows[0] == 6


def test_gradients_flow(engine, device, one_warning):
    weight = torch.ones(2, device=device, requires_grad=True)
    with torch.enable_grad(), one_warning("torch.no_grad()", marked=False):
        for _ in range(6):
            engine.step(1, lambda: (weight * 2).sum()).backward()
    assert weight.grad.tolist() == [12, 12]


def test_a_capture_that_is_refused_has_no_effect(engine, device, one_warning):
    x, state = torch.zeros(1, device=device), SimpleNamespace(count=0)

    def step():
        state.count += 1
        return x.add_(1).item()  # <-

    with one_warning("`item` reads"):
        engine.capture(1, step)
    assert (state.count, x.item()) == (0, 0)
    assert [engine.replay(1) for _ in range(3)] == [1, 2, 3] and state.count == 3


def test_a_table_that_a_capture_would_leave_unwritten_is_an_error(engine, device):
    table = cache(lambda: torch.arange(4, device=device))
    with pytest.raises(hipgraph.Error, match="`arange`.*run the step eagerly once"):
        engine.capture(1, lambda: table() + 1)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_step", [0, 1, 2])
def test_an_exception_passes_through(engine, device, error, failing_step):
    x, errors = torch.ones(4, device=device), hidden([])

    def step():
        doubled = x * 2
        if errors():
            raise errors().pop()
        return doubled + 1

    for _ in range(failing_step):
        engine.step(1, step)
    errors().append(error("mine"))
    with pytest.raises(error, match="mine"):
        engine.step(1, step)
    replays = engine.stats().replays
    assert [engine.step(1, step)[0] for _ in range(4)] == [3] * 4
    assert engine.stats().replays == replays + 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment(engine, device, request):
    model, x = torch.nn.Linear(8, 8).to(device), torch.ones(8, device=device)
    # A background job starts with Ctrl-C ignored.
    expected, handler, interrupts = model(x), signal.default_int_handler, 0
    handlers = {
        signal.SIGINT: handler,
        signal.SIGALRM: lambda *_: signal.raise_signal(signal.SIGINT),
    }
    for kind, new in handlers.items():
        request.addfinalizer(partial(signal.signal, kind, signal.signal(kind, new)))
    for number in range(150):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.01))
            for _ in range(4):
                engine.step(number, model, x)
            time.sleep(0.5)
        except KeyboardInterrupt:
            interrupts += 1
        assert all(torch.equal(engine.step(number, model, x), expected) for _ in range(4))
        assert engine._has_graph(number)
    # Python drops one that lands in a finaliser.
    assert interrupts > 100 and signal.getsignal(signal.SIGINT) is handler
