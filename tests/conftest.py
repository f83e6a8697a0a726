import os
import signal
import sys
from contextlib import closing

import pytest

# Tests run many processes on few cores, where threads would mostly wait for each other.
os.environ.setdefault("OMP_THREAD_LIMIT", "1")
# If torch counts on more threads than that limit gives, its bf16 products are left half written.
os.environ["OMP_NUM_THREADS"] = os.environ["OMP_THREAD_LIMIT"]
# A shell starts its background jobs with SIGINT ignored, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.cluster")


def pytest_configure():
    """Triton reads this as it defines a kernel, so it is set before any test is imported."""
    import torch  # after the limits on threads above

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """The slow files go first, so that parallel runners end together."""
    slow = ("test_real_weights.py", "chaos", "launch", "worker", "stages")
    items.sort(key=lambda item: [name not in item.path.parts for name in slow])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module", autouse=True)
def close_nodes():
    """Or a runner that gets most of those tests passes 1,024 open files, which fails others."""
    yield
    if rig := sys.modules.get("tests.stages.rig"):
        rig.Node.close_all()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer random Llama with a chat template and a context of 1,024."""
    from tests.tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def sandbox(tmp_path):
    """Runs the command. Fails the test if a process, a KV block or a Redis key leaks."""
    from tests.cluster import Sandbox

    with closing(Sandbox(tmp_path)) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory, tiny_model):
    from tests.cluster import Sandbox, flags

    with closing(Sandbox(tmp_path_factory.mktemp("cluster"))) as sandbox:
        (sandbox.folder / "probe.py").write_text(
            "def load(model, context):\n"
            "    context.expose('layers', lambda model, context: len(model.layers))\n"
        )
        options = flags(prefill=1, decode=1, kv_cache_tokens=8192, plugin="probe:load")
        yield sandbox.up("--model", tiny_model, *options)


@pytest.fixture
def cluster(shared_cluster):
    """A prefill and a decode worker on the tiny model, with no jobs. Leaks fail the test."""
    yield shared_cluster
    shared_cluster.check_for_leaks()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the model hub, with an empty cache, here and in child processes."""
    from huggingface_hub import constants

    from tests.hub import Hub, forget_commits

    with closing(Hub()) as hub:
        cache, files = str(tmp_path / "hub-cache"), "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", cache)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        yield hub
    forget_commits()
