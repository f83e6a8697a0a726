"""A job keeps its hub commit while the repository moves on."""

import os
import shutil
import signal

import pytest
from msgspec.structs import replace

from jobs.records import JobSpec
from jobs.store import JobStore
from model_specs.checkpoint.files import find_model
from model_specs.checkpoint.fingerprint import fingerprint
from protocol.config import Config
from splitbatch._cli.runs.saved_run import SavedRun
from splitbatch._launch.commits import follow_cluster, pin_service
from splitbatch._launch.home import Home
from splitbatch._launch.pinning import pin_commits, pin_to_job
from tests.cluster import completions, texts, wait_for
from tests.hub import forget_commits
from tests.tiny_models import save_model


@pytest.fixture
def config(hub, sandbox, tiny_model):
    hub.push("org/model", tiny_model)
    sandbox.env |= {name: os.environ[name] for name in ("HF_ENDPOINT", "HF_HUB_CACHE")}
    return Config(model="org/model", home=str(sandbox.home))


def test_only_the_run_that_has_begun_keeps_its_commit(hub, sandbox, config, tiny_model):
    rows = sandbox.write_rows("in.jsonl", completions(2))
    begun = SavedRun(config, rows, "out")
    job = begun.submit(None)
    newer = (f"org/model@{hub.push('org/model', tiny_model)}",)
    forget_commits()
    again = SavedRun(config, rows, "out")
    assert again.resume(fresh=False).id == job.id
    assert again.config.pinned == begun.config.pinned != newer
    assert SavedRun(config, rows, "out", fresh=True).config.pinned == newer
    assert SavedRun(config, rows, "another").config.pinned == newer


def test_a_job_of_the_release_finds_its_commit_in_the_cache(hub, sandbox, config, tiny_model):
    begun = pin_commits(config)
    spec = JobSpec(owner="up", model=config.model, fingerprint=fingerprint(config))
    JobStore(Home(config.home).path).create(spec, [b"{}"])
    hub.push("org/model", tiny_model)
    forget_commits()
    assert pin_to_job(config, lambda job: True) == begun != pin_commits(config)


def test_a_service_on_its_own_keeps_the_commit_that_it_first_found(hub, config, tiny_model):
    first = pin_service(config)
    commit = hub.push("org/model", tiny_model)
    forget_commits()
    assert find_model(pin_service(config)).pinned == first.pinned
    assert pin_service(replace(config, revision=commit)).pinned == (f"org/model@{commit}",)


def test_a_refused_worker_takes_the_clusters_commit_at_its_next_start(hub, config, tiny_model):
    cluster = find_model(config).pinned
    hub.push("org/model", tiny_model)
    forget_commits()
    worker = pin_service(config)
    assert not follow_cluster(worker, ("org/another@1",))
    assert not follow_cluster(replace(worker, revision="v2"), cluster)
    assert follow_cluster(worker, cluster)
    assert pin_service(config).pinned == cluster


@pytest.mark.slow
def test_restarted_workers_and_clusters_keep_the_commit(hub, sandbox, config, tmp_path):
    options = "--model", "org/model", "--kv-cache-tokens", 4096
    cluster = sandbox.up(*options)
    first = cluster.client.wait(cluster.client.submit(completions(1, 20)))["id"]
    hub.push("org/model", save_model(tmp_path / "newer", seed=1))
    [pid] = [worker["pids"][0] for worker in cluster.ready_workers().values()]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: any(w["pids"] != [pid] for w in cluster.ready_workers().values()), "a restart")
    [pid] = [worker["pids"][0] for worker in cluster.ready_workers().values()]
    address = cluster.process.service("coordinator").environ()["SPLITBATCH_COORDINATOR_URL"]
    late = sandbox.run("worker", *options, "--coordinator-url", address, status=2)
    assert "just start this worker again" in late.stderr
    assert pin_service(config).pinned == (f"org/model@{next(iter(hub.commits))}",)
    os.kill(pid, signal.SIGSTOP)  # so that the next job stays unfinished
    job = cluster.client.submit(completions(1, 20))
    cluster.stop()
    shutil.rmtree(os.environ["HF_HUB_CACHE"])

    cluster = sandbox.up(*options)
    assert f"job {job} keeps to org/model@" in cluster.process.stderr
    assert cluster.client.wait(job)["status"] == "completed"
    assert texts(cluster.client.results(job)) == texts(cluster.client.results(first))
