"""What other users of the machine can reach of a default cluster, and what junk does to it."""

import json
import os
import random
import shutil
import socket
import stat
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import zmq

from protocol.messages import PROTOCOL_VERSION
from tests.chaos.rows import MIXED
from tests.stages import rig as stages

OPTIONS = ["--prefill", 1, "--decode", 1, "--decode-tp", 2, "--kv-cache-tokens", 2048]
_BAD_BODY = b"\x96%c\x01\x01\x00\x00\x91\x80" % PROTOCOL_VERSION
_JUNK = [b"", b"\xc1", b"\x91" * 100_000, _BAD_BODY, b"\x1b[2J[bold]"]


def tcp_listeners(rig):
    """The address of each listening socket of the cluster's own processes, and its pid."""
    return {
        tuple(connection.laddr): process.pid
        for process in rig.process.members()
        for connection in process.net_connections("inet")
        if connection.status in ("LISTEN", "NONE")  # UDP has no status
    }


def is_for_its_owner(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_every_socket_is_on_loopback_or_in_a_private_folder(rig):
    listeners = tcp_listeners(rig)
    assert {host for host, _ in listeners} == {"127.0.0.1"}
    assert set(rig.pids("prefill-0")) <= set(listeners.values())
    assert rig.process.service("redis").pid not in listeners.values()

    members = rig.process.members()
    paths = {link.laddr for each in members for link in each.net_connections("unix")} - {""}
    assert {Path(path).name for path in paths} == {"redis", "coordinator"}
    assert all(is_for_its_owner(Path(path).parent) for path in paths)


def test_the_key_is_needed_and_is_in_no_log_or_open_file(rig):
    rig.finish(rig.client.submit(MIXED[:2]), MIXED[:2])
    key, home = rig.cluster.key, rig.cluster.sandbox.home
    with httpx.Client(base_url=rig.cluster.url, trust_env=False) as http:
        for headers in ({}, {"Authorization": f"Bearer {key[:-1]}"}):
            assert http.get("/v1/batches", headers=headers).status_code == 401

    holders = {p for p in home.rglob("*") if p.is_file() and key.encode() in p.read_bytes()}
    assert holders == {home / "key", home / "clusters/up.json"}
    assert key not in rig.process.stderr + rig.process.stdout
    assert all(map(is_for_its_owner, [home, *holders, *home.iterdir()]))


def test_junk_on_every_socket_kills_nothing(rig):
    rows = MIXED[:24]
    rig.gates.close("decode")
    job = rig.client.submit(rows)
    rig.until(lambda: rig.is_mid_step("decode-0"), "a decode step")
    before = {process.pid for process in rig.process.members()}
    listeners, [source] = tcp_listeners(rig), rig.pids("prefill-0")
    logs = rig.cluster.sandbox.home / "logs/up"

    for address in listeners:
        with socket.create_connection(address) as peer, suppress(ConnectionError):
            peer.sendall(random.Random(0).randbytes(4096))

    [kv] = [f"tcp://{host}:{port}" for (host, port), pid in listeners.items() if pid == source]
    control = rig.settings()["SPLITBATCH_COORDINATOR_URL"]
    for address, log, words in [
        (control, logs / "coordinator.log", "dropped a malformed frame"),
        (kv, logs / "prefill-0.log", "KV request"),
    ]:
        with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
            peer.linger = 0
            peer.connect(address)
            for junk in _JUNK:
                peer.send(junk)
            rig.until(
                lambda log=log, words=words: log.read_text().count(words) >= len(_JUNK), words
            )

    rig.finish(job, rows)
    assert {process.pid for process in rig.process.members()} == before
    assert "\x1b" not in rig.process.stderr


@pytest.fixture
def with_own_code(tiny_model, tmp_path):
    """A model, and the file that its code would write."""
    model, proof = tmp_path / "model", tmp_path / "it ran"
    shutil.copytree(tiny_model, model)
    (model / "remote.py").write_text(f"open({os.fspath(proof)!r}, 'w').close()\n")
    for name, auto_map in [
        ("config.json", {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["remote.Tokenizer", "remote.Tokenizer"]}),
    ]:
        settings = json.loads((model / name).read_text())
        (model / name).write_text(json.dumps(settings | {"auto_map": auto_map}))
    return model, proof


def test_loading_a_model_runs_none_of_its_code(with_own_code):
    model, proof = with_own_code
    assert stages.Rig(model).run([stages.request([5])])
    assert not proof.exists()


@pytest.mark.slow
def test_a_worker_runs_none_of_a_models_code(rig, with_own_code):
    model, proof = with_own_code
    # It loads all of the model before the handshake tells it that this cluster has another.
    assert "refused" in rig.start_worker("guest", "both", "--model", model).wait(2).stderr
    assert not proof.exists()
