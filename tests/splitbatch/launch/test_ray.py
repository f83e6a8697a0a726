"""What only the Ray launcher has: nodes to lose, and a Ray of its own to clean up."""

import json
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from splitbatch._launch.on_ray.settings import QUIET
from tests.chaos.rows import MIXED, assert_undisturbed
from tests.cluster import COMMAND, flags, read_rows, wait_for
from tests.compose.networks import Namespaces, make_network

pytest.importorskip("ray")

NODE = (sys.executable, "-P", "-m", "splitbatch._launch.on_ray.node")
DRIVER = (sys.executable, "-m", "tests.splitbatch.launch.ray_driver")
ROWS = MIXED[:32]


class Node:
    """A Ray node with a network stack of its own, where this machine allows that."""

    def __init__(self, sandbox, network, folder, cpus, head=None):
        self._sandbox = sandbox
        self._inside = network.add(folder.name, folder.name)
        apart = isinstance(network, Namespaces)
        self.host = network.url(folder.name, 0)[len("http://") : -2] if apart else "127.0.0.1"
        options = ["--cpus", cpus, "--host", self.host, *(["--join", head.address] if head else [])]
        self.process = sandbox.start(folder, *options, command=(*self._inside, *NODE))
        self.process.wait_until((folder / "address").exists, "its Ray has started")
        self.address = (folder / "address").read_text()

    def start(self, *arguments):
        return self._sandbox.start(*arguments, command=(*self._inside, *COMMAND))

    def run(self, *arguments):
        return self.start(*arguments).wait()

    def pids(self):
        return {process.pid for process in self.process.members()}


@pytest.fixture
def nodes(sandbox):
    """A head with room for two groups, and a larger node, which Ray therefore fills first."""
    with (
        tempfile.TemporaryDirectory() as folder,  # short enough for sockets
        closing(make_network(Path(folder), [])) as network,
    ):
        sandbox.env |= QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": Path(folder).name}
        sandbox.env |= {"TMPDIR": folder, "UCX_TLS": "tcp"}
        made = []
        try:
            made.append(Node(sandbox, network, Path(folder, "head"), cpus=2))
            made.append(Node(sandbox, network, Path(folder, "other"), cpus=3, head=made[0]))
            yield made
        finally:
            for node in made:
                node.process.kill_all()


@pytest.mark.slow
def test_a_job_finishes_while_one_of_two_nodes_is_killed(sandbox, nodes, tiny_model):
    pytest.importorskip("nixl")
    head, other = nodes
    plugin = sandbox.folder / "gate.py"
    plugin.write_text("from tests.chaos.plugin import load")
    up = head.start(
        "up",
        *flags(
            model=tiny_model,
            port=0,
            plugin="gate:load",
            launcher="ray",
            ray_address=head.address,
            kv_transport="nixl",
            prefill=1,
            decode=1,
            kv_cache_tokens=512,
        ),
    )
    up.wait_to_say("ready at")

    def groups():
        return {group["id"]: group["pids"][0] for group in head.run("workers", "--json").json()}

    def results(job):
        head.run("status", job, "--watch")
        head.run("results", job, "-o", "out.jsonl")
        return read_rows(sandbox.folder / "out.jsonl")

    doomed = [group for group, pid in groups().items() if pid in other.pids()]
    assert doomed
    rows = sandbox.write_rows("in.jsonl", ROWS)
    undisturbed = results(head.run("submit", rows).stdout.strip())

    gate = sandbox.folder / "decode.gate"
    gate.write_bytes(bytes(30))
    job = head.run("submit", rows).stdout.strip()
    up.wait_until(lambda: list(sandbox.folder.glob("*.waiting")), "decode has stopped in a step")
    done = wait_for(lambda: head.run("status", job, "--json").json()["request_counts"]["completed"])
    assert done < len(ROWS)
    plugin.unlink()  # as on a node that does not share the working folder
    other.process.kill_all()
    gate.unlink()

    assert_undisturbed(results(job), ROWS, {row["custom_id"]: row for row in undisturbed})
    for group in doomed:
        assert f"restarting {group}, which" in up.stderr
    assert "comes over NIXL" in (sandbox.home / "logs/up/decode-0.log").read_text()
    survivors = set(groups().values())
    assert len(survivors) == 2 and survivors <= head.pids()
    assert up.stdout == ""

    up.signal(signal.SIGKILL)
    wait_for(lambda: not survivors & head.pids(), "the groups to end with the command")
    assert head.process.popen.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("visible", "pools", "ranks"),
    [
        ("7,2,5,4", {"prefill": 2, "decode_tp": 2}, ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
        ("3,1", {"prefill": 2, "decode": 2}, ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]),
    ],
    ids=["whole", "shared"],
)
def test_groups_get_their_gpus_and_keep_them_across_a_restart(sandbox, visible, pools, ranks):
    with tempfile.TemporaryDirectory() as folder:
        sandbox.env |= QUIET | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": Path(folder).name}
        sandbox.env |= {"TMPDIR": folder, "CUDA_VISIBLE_DEVICES": visible}
        sandbox.env["PYTHONPATH"] = str(Path(__file__).parents[3])
        node = sandbox.start(folder, "--cpus", 4, "--gpus", len(set(ranks)), command=NODE)
        try:
            address = Path(folder, "address")
            node.wait_until(address.exists, "Ray has started")
            settings = json.dumps(pools | {"ray_address": address.read_text()})
            lives = sandbox.run(settings, command=DRIVER).json().values()
        finally:
            node.kill_all()
    assert all(first == second for first, second in lives)
    assert sorted(device for first, _ in lives for device in first.split(",")) == ranks


@pytest.mark.slow
def test_a_private_ray_ends_with_a_killed_command(sandbox, tiny_model):
    up = sandbox.start("up", "--model", tiny_model, "--port", 0, "--launcher", "ray")
    log = sandbox.home / "logs/up/worker-0.log"
    up.wait_until(lambda: log.exists() and "Ray placed it" in log.read_text(), "a placement")
    [raylet] = [process for process in up.members() if process.name() == "raylet"]
    assert len(raylet.environ()["RAY_AUTH_TOKEN"]) == 64
    [node] = [parent for parent in raylet.parents() if NODE[-1] in parent.cmdline()]
    folder = Path(node.cmdline()[4])
    up.signal(signal.SIGKILL)
    wait_for(lambda: not up.members() and not folder.parent.exists(), "the end of Ray")
