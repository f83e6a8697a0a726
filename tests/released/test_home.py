"""Today's code opens a home folder that the released commit wrote."""

import json
import tarfile

import openai
import pytest

from protocol.config import Config
from splitbatch._cli.runs.saved_run import SavedRun
from tests.cluster import completions, texts
from tests.released.make_home import (
    DATA,
    FINISHED_RUNS,
    KEY,
    LONG_ROWS,
    LONG_TOKENS,
    MODEL,
    SHORT_ROWS,
    UNFINISHED_RUN,
)

JOBS = json.loads((DATA / "jobs.json").read_text())


@pytest.fixture
def released(sandbox):
    with tarfile.open(DATA / "folder.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since Python 3.11.4
        archive.extractall(sandbox.folder)
    return sandbox


def parse(jsonl):
    return [json.loads(line) for line in jsonl.splitlines()]


def holds(new, old):
    """Whether `new` is `old`, but for keys that were added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def assert_as_stored(rows, name):
    assert holds(rows, parse(JOBS[name]["results"])), rows


def assert_resumed(rows, name):
    """The stored rows stay, and the others begin as the release answers the same prompts."""
    assert_as_stored(rows[:SHORT_ROWS], name)
    usages = [row["response"]["body"]["usage"] for row in rows[SHORT_ROWS:]]
    assert [usage["completion_tokens"] for usage in usages] == [LONG_TOKENS] * LONG_ROWS
    openings = texts(parse(JOBS["plain"]["results"]))
    for text, opening in zip(texts(rows), openings, strict=True):
        assert text.startswith(opening.rstrip("\ufffd"))  # it may end inside a character


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_a_finished_run_is_written_out_and_not_computed_again(released, name):
    run = released.run(*FINISHED_RUNS[name])
    assert f"job {JOBS[name]['id']} has already run" in run.stderr
    assert_as_stored(parse(run.stdout), name)
    assert not any(log.stat().st_size for log in released.home.glob("logs/*/*"))


def test_an_unfinished_run_resumes_with_its_rows(released):
    run = released.run(*UNFINISHED_RUN, "--report", "report.json")
    assert JOBS["unfinished run"]["id"] in run.stderr
    assert json.loads((released.folder / "report.json").read_text())["resumed_rows"] == SHORT_ROWS
    assert_resumed(parse(run.stdout), "unfinished run")


def test_its_answers_are_reused_for_another_input(released, monkeypatch):
    """Its runs wrote to stdout, which only `SavedRun` itself can take for a file."""
    monkeypatch.chdir(released.folder)
    config = Config(model="model", device="cpu", home=str(released.home))
    rows = released.write_rows("new.jsonl", completions(SHORT_ROWS + LONG_ROWS + 1)[::-1])
    assert not SavedRun(config, rows, "another output").may_reuse(None)
    saved = SavedRun(config, rows, "-")
    job = saved.reuse(saved.submit(None))
    reused = parse(b"".join(saved.store.results(job.id)))
    assert texts(reused) == texts(parse(JOBS["plain"]["results"]))[::-1]
    assert set(job.searched) == {JOBS[name]["id"] for name in ("plain", "unfinished run")}


def test_up_serves_and_resumes_its_jobs(released):
    finished, unfinished = JOBS["finished up"]["id"], JOBS["unfinished up"]["id"]
    assert_as_stored(parse(released.run("results", unfinished).stdout), "unfinished up")

    cluster = released.up(*MODEL)
    assert {batch["id"] for batch in cluster.client.jobs()} == {job["id"] for job in JOBS.values()}
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY) as sdk:
        batch = sdk.batches.retrieve(finished)
        assert_as_stored(parse(sdk.files.content(batch.output_file_id).text), "finished up")
        upload = sdk.files.content(batch.input_file_id).text
    assert upload == (released.folder / "short.jsonl").read_text()

    assert cluster.client.wait(unfinished)["status"] == "completed"
    assert_resumed(list(cluster.client.results(unfinished)), "unfinished up")
