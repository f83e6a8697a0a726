import socket
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.cluster import COMMAND, Sandbox, read_rows, texts, wait_for
from tests.compose.files import compose_config
from tests.compose.networks import Namespaces, make_network
from tests.compose.project import up
from tests.oracle import greedy


@pytest.fixture
def stage():
    """A sandbox and a network. The folder's path is short enough for Redis's socket."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        closing(make_network(Path(folder), ports=(7000, 8000))) as network,
        closing(Sandbox(Path(folder))) as sandbox,
    ):
        containers = {}
        yield sandbox, network, containers
        for container in containers.values():
            container.process.kill_all()


@pytest.fixture
def proxy():
    """Docker gives every container its user's proxy, which cannot reach the other services."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        yield {"http_proxy": url, "no_proxy": "example.com"}


def test_a_job_from_the_host_runs_through_the_services(stage, proxy, tiny_model):
    sandbox, network, containers = stage
    settings = {"MODEL": str(tiny_model), "KV_CACHE_TOKENS": "2048", "THREADS": "1"}
    config = compose_config(**{f"SPLITBATCH_{name}": value for name, value in settings.items()})
    for service in config["services"].values():
        service.setdefault("environment", {}).update(proxy)
    for container in up(sandbox, network, config, decode=3):
        containers[container.name] = container

    [port] = config["services"]["api"]["ports"]
    key = containers["api0"].execute("cat", "/srv/key/key").wait().stdout.strip()
    client = {"SPLITBATCH_URL": network.url("api", port["target"]), "SPLITBATCH_API_KEY": key}

    def cli(*arguments, status=0, **variables):
        command = (*network.host, *COMMAND)
        return sandbox.run(*arguments, command=command, env=client | variables, status=status)

    assert "key" in cli("workers", status=1, SPLITBATCH_API_KEY="another").stderr
    if not isinstance(network, Namespaces):  # with one host name, one group passes every check
        wait_for(lambda: len(cli("workers", "--json").json()) == 4, "the other groups")
    groups = cli("workers", "--json").json()
    assert sorted(group["role"] for group in groups) == ["decode"] * 3 + ["prefill"]

    prompts = [[10 + row, *range(60, 100 + row)] for row in range(24)]
    body = {"max_tokens": 6, "temperature": 0}
    rows = sandbox.write_rows("in.jsonl", [{"prompt": prompt, **body} for prompt in prompts])
    job = cli("submit", rows).stdout.strip()

    def status():
        # A worker that advertises an address which the others cannot reach fails here.
        assert not [each for each in containers.values() if "cannot pull" in each.process.stderr]
        return cli("status", job, "--json").json()

    wait_for(lambda: status()["status"] == "completed", "the job")
    assert status()["progress"]["kv_bytes"] > 0
    cli("results", job, "-o", sandbox.folder / "out.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    expected = [greedy(tiny_model, prompt, body["max_tokens"]) for prompt in prompts]
    found = texts(read_rows(sandbox.folder / "out.jsonl"))
    assert found == tokenizer.batch_decode(expected, skip_special_tokens=True)

    drained = containers.pop("decode2")
    drained.stop()
    if isinstance(network, Namespaces):  # on loopback, all have one host name
        wait_for(lambda: not drained.is_healthy(), "a stopped worker's health check to fail")
    for container in reversed(containers.values()):
        container.stop()
