import contextlib
import gc
import os
import signal
import threading
from pathlib import Path

import pytest

from tests.support.distribution import InGroups, place_in_line

# Test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# As in an engine that starts JAX itself.
os.environ.setdefault("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# On several threads, PyTorch's first cosine is now and then off by 1e-4, from a race in MKL.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """One cache for the whole run, shared by its workers and apart from the user's."""
    from tests.support.compile_once import share_equal_programs

    root = tmp_path_factory.getbasetemp()
    shared = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        if folder := os.environ.setdefault("JAXINFER_CACHE_DIR", str(shared / "programs")):
            share_equal_programs(patch, Path(folder).expanduser())
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"))


def pytest_xdist_make_scheduler(config, log):
    """Many workers take single tests instead, or most would wait for the longest group."""
    few_workers = len(config.getoption("tx")) <= 4
    return InGroups(config, log) if few_workers and config.getoption("dist") == "worksteal" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        names = {mark.name for mark in item.iter_markers()}
        # So that some GPU command runs every test that nothing else can.
        if "hopper" in names and not any(name.startswith("gpu_") for name in names):
            item.add_marker("gpu_core")
    if "exhaustive" not in (asked := config.option.markexpr):
        config.option.markexpr = f"({asked}) and not exhaustive" if asked else "not exhaustive"
    yield
    if "gpu_" not in asked:
        items.sort(key=place_in_line)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of PyTorch, transformers and JAX


def pytest_runtest_setup(item):
    if item.get_closest_marker("hopper"):
        import jax

        if getattr(jax.devices()[0], "compute_capability", None) != "9.0":
            pytest.skip("needs an H100 or H200")
    if item.get_closest_marker("gpu_mosaic"):
        import jax

        from pallas_kernels.mosaic import HAS_MMA, suits

        if not (HAS_MMA and suits(jax.devices()[0])):
            pytest.skip("needs JAX 0.11.2, and an NVIDIA GPU since the A100")


@pytest.fixture(scope="session")
def float32_llm(tiny_model):
    from tests.support.helpers import small_llm

    return small_llm(tiny_model, dtype="float32")


@pytest.fixture(scope="session")
def llm(tiny_model):
    """In bfloat16, so on a GPU this is its own backend."""
    from tests.support.helpers import small_llm

    return small_llm(tiny_model)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A background job ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def press_ctrl_c():
    return lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture
def ending_early(monkeypatch):
    """Within it, every sample ends at its first token, for the reasons given."""
    from jaxinfer.engine.request import Request

    @contextlib.contextmanager
    def ending_early(finish_reason, stop_reason=None):
        def append(request, token_id, append=Request.append):
            append(request, token_id)
            request.result.finish_reason, request.result.stop_reason = finish_reason, stop_reason

        with monkeypatch.context() as patch:
            patch.setattr(Request, "append", append)
            yield

    return ending_early
