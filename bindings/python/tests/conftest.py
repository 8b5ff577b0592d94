"""Tests run on the GPU if there is one, and otherwise on a simulated one."""

import warnings
from contextlib import contextmanager

import pytest
import simulation
import torch

import hipgraph

HAS_GPU = torch.cuda.is_available()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("download") and config.option.markexpr != "download":
            item.add_marker(pytest.mark.skip(reason="needs a download; pass `-m download`"))


@pytest.fixture
def device(monkeypatch):
    if not HAS_GPU:
        simulation.install(monkeypatch)
    torch.manual_seed(0)
    with torch.no_grad():
        yield "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def engine(device):
    return hipgraph.Engine()


@pytest.fixture
def one_warning():
    """Expects one `EagerWarning` with all of `words`, at a line that is marked `# <-`."""

    @contextmanager
    def expect(*words, marked=True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
        ours = [it for it in caught if it.category is hipgraph.EagerWarning]
        assert len(ours) == 1, [str(it.message) for it in ours]
        [warning] = ours
        for word in (*words, f"{warning.filename}:{warning.lineno}: "):
            assert word in str(warning.message)
        if marked:
            with open(warning.filename) as file:
                assert "# <-" in file.readlines()[warning.lineno - 1], warning.message

    return expect
