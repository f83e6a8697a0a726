"""What `status` says of each job, and the prefixes that stand for a job's id."""

import json
import re
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from jobs.records import Damaged
from jobs.store import database
from protocol.config import Config
from splitbatch import ClientError
from tests.cluster import completions
from tests.jobs import samples
from tests.splitbatch.cli.in_process import Commands


@pytest.fixture
def commands(sandbox):
    return Commands(sandbox.home)


def stored(commands, name="in.jsonl", model="org/model"):
    spec = replace(samples.SPEC, input_name=name, model=model)
    return commands.store.create(spec, [samples.jsonl(completions(2))]).id


def test_each_job_has_its_input_model_start_and_duration(commands):
    ended, damaged = stored(commands), stored(commands)
    running = stored(commands, "a/" * 30 + "reviews.csv", "/models/" * 9 + "llama")
    began = int(time.mktime((2025, 3, 4, 5, 6, 0, 0, 0, -1)))
    folders = commands.store.home / "jobs"
    with closing(database.connect(folders / ended)) as db, database.editing(db) as job:
        job.created_at, job.status, job.times = began, "completed", {"completed": began + 200}
    database.mark_damaged(folders / damaged, Damaged(damaged, "a flipped bit"))

    lines = {line.split()[0]: line for line in commands("status")[1].splitlines()}
    assert re.search("INPUT +MODEL +STARTED +DURATION$", lines["JOB"])
    assert re.search("in.jsonl +org/model +2025-03-04 05:06 +3 min 20 s$", lines[ended])
    assert re.search(r" \.\.\.\S+/reviews.csv +\.\.\.\S+/llama +.* \d+ s$", lines[running])
    assert lines[damaged].endswith(" -")
    said = commands("status", ended)[1]
    assert "input: in.jsonl; started: 2025-03-04 05:06; duration: 3 min 20 s" in said


def test_a_run_records_its_input(sandbox, commands, tiny_model):
    rows = sandbox.write_rows("in.jsonl", completions(2))
    commands("run", rows, "-o", sandbox.folder / "out", "--model", tiny_model, "--device", "cpu")
    [batch] = json.loads(commands("status", "--json")[1])
    assert batch["input_name"] == str(rows)


@pytest.mark.parametrize(
    "command", ["status", "results -o out", "cancel", "retry", "explain r0", "delete"]
)
def test_a_command_takes_a_prefix_of_one_job_only(commands, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = stored(commands), stored(commands)
    name, *rest = command.split()
    status, said = commands(name, first[:9], *rest)
    assert status == 2 and first in said and second in said
    for prefix in (first[:22], second[6:22]):
        said = commands(name, prefix, *rest)[1]
        assert (first if prefix in first else second) in said and "no job" not in said


@pytest.mark.parametrize("prefix", ["", "batch_"])
def test_an_empty_prefix_deletes_nothing(commands, prefix):
    job = stored(commands)
    assert commands("delete", prefix)[0] == 2
    assert commands.store.ids() == [job]


def test_a_cluster_takes_prefixes_too(cluster):
    client = cluster.client
    job = client.submit(cluster.sandbox.write_rows("in.jsonl", completions(1)))
    other, prefix = client.submit(completions(1)), job[6:22]
    batch = client.wait(prefix)
    assert (batch["id"], batch["input_name"]) == (job, "in.jsonl")
    assert client.cancel(prefix)["id"] == client.retry(prefix)["id"] == job
    assert client.explain(prefix, "r0")["state"] == "completed"
    assert len(list(client.results(prefix))) == 1
    with pytest.raises(ClientError, match=f"jobs start with .*{other}"):
        client.delete(job[:9])
    remote = {"SPLITBATCH_HOME": "elsewhere", "SPLITBATCH_URL": cluster.url}
    said = cluster.run("delete", prefix, env=remote | {"SPLITBATCH_API_KEY": cluster.key}).stderr
    assert f"job {job} is deleted" in said


def test_a_runs_job_can_be_retried_beside_another_cluster(cluster):
    commands = Commands(cluster.sandbox.home)
    job = commands.store.create(
        replace(samples.SPEC, owner="run-x"), [samples.jsonl(completions(1))]
    )
    commands.store.intake(job.id, Config())
    with closing(commands.store.claim(job.id, "run-x", commands.store.next_epoch("run-x"))) as held:
        held.fail("it broke")
    status, said = commands("retry", job.id)
    assert status == 0 and "its `splitbatch run` command" in said
    commands.store.delete(job.id)
