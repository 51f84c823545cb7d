import functools
import gc
import os

import pytest

# Tiny models gain nothing from threads, and lose much to them on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and transformers have imported


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """Gives the folder of a tiny model of a family."""

    @functools.cache
    def make(family="llama", **changes):
        from tests.tiny import save_model

        return save_model(tmp_path_factory.mktemp(family), family, **changes)

    return make


@pytest.fixture(scope="session")
def tiny(model_of):
    return model_of("llama")


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr("rollwise.kernels.cpu.library.load", lambda: None)


@pytest.fixture(params=["c", "torch"])
def either_kernels(request):
    if request.param == "torch":
        request.getfixturevalue("no_compiler")


@pytest.fixture
def no_scoring_retries(monkeypatch):
    """A broken reward is tried only once more, and not for as long as an outage might last."""
    for name in ("MAX_OUTAGE_S", "MAX_OUTAGE_AT_START_S"):
        monkeypatch.setattr(f"rollwise.rollout.generator.{name}", 0)
