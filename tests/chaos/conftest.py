import sys
from contextlib import closing

import pytest

pytest.register_assert_rewrite("tests.chaos.rig", "tests.chaos.rows")

from tests.chaos.rig import ONE_THREAD, Rig  # noqa: E402
from tests.chaos.rows import LONG, MIXED, SHORT  # noqa: E402
from tests.cluster import Sandbox, read_rows  # noqa: E402

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # prlimit and /proc


@pytest.fixture(scope="session")
def undisturbed(request, tmp_path_factory, tiny_model):
    """Every row's result from one colocated worker to which nothing happens, by `custom_id`."""
    any_slow = any(item.get_closest_marker("slow") for item in request.session.items)
    with closing(Sandbox(tmp_path_factory.mktemp("undisturbed"))) as sandbox:
        rows = sandbox.write_rows("in.jsonl", LONG + MIXED + SHORT * any_slow)
        options = ["--model", tiny_model, "--kv-cache-tokens", 16384]
        sandbox.run("run", rows, "-o", "out.jsonl", *options, env=ONE_THREAD)
        return {row["custom_id"]: row for row in read_rows(sandbox.folder / "out.jsonl")}


@pytest.fixture(scope="module")
def module_rig(request, tmp_path_factory, tiny_model, undisturbed):
    options = ["--model", tiny_model, *request.module.OPTIONS]
    with Rig.up(tmp_path_factory.mktemp("chaos"), undisturbed, *options) as rig:
        yield rig


@pytest.fixture
def rig(module_rig):
    """A cluster with the module's OPTIONS, which its tests share. Leaks fail the test."""
    yield module_rig
    module_rig.tidy()
