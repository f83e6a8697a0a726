"""The probes, as real processes. On the CPU they use gloo and ZeroMQ for NCCL and CUDA IPC."""

import pytest

from protocol.config import Config
from splitbatch._doctor import self_test
from splitbatch._launch.reaper import Reaper, socket_parent


def test_two_ranks_exchange_bytes_both_ways(sandbox, tiny_model):
    findings = sandbox.run("doctor", "--model", tiny_model, "--tp", 2, "--json").json()
    details = {each["check"]: each["detail"] for each in findings if each["status"] == "ok"}
    assert details["KV transfer"] == "2 ranks read each other's blocks over ZeroMQ"
    assert details["collectives"] == "2 ranks sum, gather and broadcast over gloo"


def test_a_fault_is_printed_with_its_remedy(sandbox):
    lines = sandbox.run("doctor", "--model", sandbox.folder, status=1).stdout.splitlines()
    assert [line.split()[0] for line in lines[-2:]] == ["fault", "remedy"]


def test_options_that_a_run_would_refuse_are_faults(sandbox):
    options = "--media-root", "absent", "--ray-address", "auto", "--host", "0.0.0.0", "--json"
    findings = sandbox.run("doctor", *options, status=1).json()
    root, ray, key = (each["detail"] for each in findings if each["status"] == "fault")
    assert "not a folder" in root and "--launcher ray" in ray and "needs a key" in key


WRONG_BYTES = (
    "import kv_transfer.copier as c; c.gather = lambda source, target, pairs: target.zero_()"
)


@pytest.mark.parametrize(
    ("sabotage", "seconds", "stage", "words"),
    [
        ("import time; time.sleep(100)", 0.3, "KV transfer", "hung for 0.3 s (so not tried: coll"),
        ("import os; print('ouch', flush=True); os._exit(7)", 120, "KV transfer", "status 7: ouch"),
        pytest.param(WRONG_BYTES, 120, "KV transfer", "bytes differ", marks=pytest.mark.slow),
        pytest.param(
            "import torch.distributed as d; d.all_reduce = lambda x: None",
            120,
            "collectives",
            "wrong values",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_probe_that_fails_is_reported(monkeypatch, tmp_path, sabotage, seconds, stage, words):
    (tmp_path / "sitecustomize.py").write_text(sabotage)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(self_test, "STAGE_SECONDS", seconds)
    with Reaper(socket_parent()) as reaper:
        findings = list(self_test.self_test(Config(), ["cpu", "cpu"], reaper))
    [fault] = [finding for finding in findings if finding.status == "fault"]
    assert (fault.check, fault.remedy) == (stage, self_test.REMEDIES[stage])
    assert words in fault.detail


@pytest.mark.gpu
def test_on_a_gpu(sandbox):
    options = ("--device", "cuda", "--prefill", 1, "--decode", 1, "--json")
    details = {each["check"]: each["detail"] for each in sandbox.run("doctor", *options).json()}
    assert "match their references" in details["kernels"]
    assert details["KV transfer"].endswith("over CUDA IPC")
