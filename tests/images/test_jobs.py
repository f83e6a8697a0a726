"""Images in the job store, in `run` and in tables. No model computes here."""

import base64
import json
import signal
import sqlite3
import threading
import time
from contextlib import closing
from hashlib import sha256

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from protocol.config import Config
from splitbatch._tables.input.images import image_parts
from tests.cluster import read_rows, wait_for
from tests.jobs.samples import answer, claim, prompt_of, results, submit
from tests.splitbatch.cli.in_process import Runs
from tests.vision_models import data_url, image_row, picture

A, B, C = (picture(20, 10, seed) for seed in range(3))


def taken(store, job):
    with closing(claim(store, job)) as held:
        return held.take(1000)


def files_of(work):
    return [work.images[image.digest] for image in prompt_of(work).images]


def images_db(store, job):
    return store.home / "jobs" / job.id / "images.db"


@pytest.fixture
def run(sandbox, tiny_model):
    return Runs(sandbox, tiny_model)


def test_each_image_is_read_and_stored_once_and_goes_with_its_rows(store, root, server):
    (root / "a.png").write_bytes(A)
    server.files = {"a": A, "b": B}
    sources = [A, ["a.png"], [f"{server.url}/a"], [f"{server.url}/b"], [f"{server.url}/absent"]]
    rows = [image_row(source, f"say {n}") for n, source in enumerate(sources * 20)]
    rows.append({"prompt": "text"})
    job = submit(store, rows, media_root=str(root), media_host=(server.host,))
    (root / "a.png").unlink()
    assert (job.images, job.totals.errors) == (2, {"image_unavailable": 20})
    assert set(server.hits.values()) == {1}
    works = {work.row: work for work in taken(store, job)}
    assert [files_of(works[row]) for row in (1, 2, 3, 4, 101)] == [[A], [A], [A], [B], []]
    assert prompt_of(works[1]).images[0].digest == sha256(A).digest()


def test_a_job_of_text_has_no_file_of_images(store):
    job = submit(store, [{"prompt": "text"}], media_host=("127.0.0.1",))
    assert job.images is None and not images_db(store, job).exists()


def test_a_jobs_images_count_towards_its_size(store, root):
    (root / "a").write_bytes(picture(300, 300, format="BMP"))
    job = submit(store, [image_row(["a"])], media_root=str(root), max_job_bytes=200_000)
    assert job.status == "failed" and "images are past --max-job-bytes" in job.error


def test_a_rows_distinct_images_must_fit_in_a_message(store, monkeypatch):
    monkeypatch.setattr("jobs.validation.images.MAX_IMAGES_BYTES", len(A) + len(B))
    job = submit(store, [image_row(A, B, A), image_row(A, B, C)])
    assert [row["error"]["code"] for row in results(store, job)] == ["limit_exceeded"]
    assert [work.row for work in taken(store, job)] == [1]


def test_ctrl_c_does_not_wait_for_downloads(store, server):
    def interrupt():
        wait_for(lambda: server.hits)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    rows = [image_row([f"{server.url}/drip?{n}"]) for n in range(100)]
    threading.Thread(target=interrupt).start()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        submit(store, rows, media_host=(server.host,))
    assert time.monotonic() - began < 10


def test_downloads_run_side_by_side(store, server):
    server.files, server.barrier = {"a": A}, threading.Barrier(8)
    rows = [image_row([f"{server.url}/a?{n}"]) for n in range(8)]
    assert not submit(store, rows, media_host=(server.host,)).totals.failed


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_the_plan_puts_the_questions_about_one_page_together(store, order):
    """Whichever comes first in the message. Rows that differ only in their images both run."""
    rows = [image_row(*[page, f"{n} say"][order]) for n in range(4) for page in (A, B, C)]
    works = taken(store, submit(store, rows))
    groups = [{(work.prefix, *files_of(work)) for work in works[n : n + 4]} for n in (0, 4, 8)]
    assert len(works) == 12 and [len(group) for group in groups] == [1, 1, 1]
    assert len({work.prefix for work in works} - {0}) == 3


@pytest.mark.parametrize("damage", ["bytes", "row", "header", "file"])
def test_a_damaged_image_never_runs_and_is_repaired(store, root, damage):
    (root / "b.png").write_bytes(B)
    job = submit(store, [image_row(A), image_row(["b.png"])], media_root=str(root))
    with closing(claim(store, job)) as held:
        held.commit([answer(1)])
    path = images_db(store, job)
    if damage in ("bytes", "row"):
        with closing(sqlite3.connect(path)) as db, db:
            change = "UPDATE images SET data = 'x'" if damage == "bytes" else "DELETE FROM images"
            db.execute(change)
    else:
        path.write_bytes(b"x" * 4096) if damage == "header" else path.unlink()
    with closing(claim(store, job)) as held:
        assert not held.take(10)
        assert "repairs it" in held.damaged[0].failure.message
    job = store.repair(job.id, Config(media_root=str(root)))
    assert job.totals.completed == 1
    assert [files_of(work) for work in taken(store, job)] == [[B]]
    assert store.repair(job.id, Config()) is None


def test_a_repair_of_the_rows_keeps_the_images_that_were_read(store, root):
    (root / "b.png").write_bytes(B)
    job = submit(store, [image_row(["b.png"])], media_root=str(root))
    (root / "b.png").write_bytes(C)
    with closing(sqlite3.connect(images_db(store, job).with_name("job.db"))) as db, db:
        db.execute("UPDATE rows SET payload = x'00'")
    job = store.repair(job.id, Config())
    assert [files_of(work) for work in taken(store, job)] == [[B]] and not results(store, job)


def test_resume_and_reuse_compare_what_the_paths_hold(run, root):
    for name, data in zip("abc", (A, B, C), strict=True):
        (root / name).write_bytes(data)
    rows, options = [image_row([name], "say") for name in "abcd"], ("--media-root", root)
    run.commands.stop_after = 2
    assert run(rows, *options, status=1) == 2
    assert run(rows, *options, status=3) == 1 and "resuming" in run.said
    first = read_rows(run.out)
    (root / "a").rename(root / "kept")  # the job has its bytes
    assert run(rows, *options, status=3) == 0 and "already run" in run.said
    (root / "kept").rename(root / "a")
    (root / "b").write_bytes(picture(9, 9))
    (root / "d").write_bytes(picture(8, 8))
    assert run(rows, *options) == 2 and "images have changed" in run.said
    same = [
        bool(old["response"])
        and old["response"]["body"]["choices"] == new["response"]["body"]["choices"]
        for old, new in zip(first, read_rows(run.out), strict=True)
    ]
    assert same == [True, False, True, False]
    assert run([image_row(C, "say")]) == 0  # the same image, from elsewhere


def test_an_image_that_is_gone_keeps_its_answer_when_another_changes(run, root):
    for name, data in zip("abc", (A, B, C), strict=True):
        (root / name).write_bytes(data)
    rows, options = [image_row([name], "say") for name in "abc"], ("--media-root", root)
    assert run(rows, *options) == 3 and "stand in" not in run.said
    first = read_rows(run.out)[0]["response"]["body"]["choices"]
    (root / "a").unlink()
    for size in (8, 9):
        (root / "c").write_bytes(picture(size, size))
        assert run(rows, *options) == 1
        assert "stand in for 1 of its images" in run.said and "'a' cannot be read" in run.said
        assert read_rows(run.out)[0]["response"]["body"]["choices"] == first


def test_a_failed_image_has_its_present_cause(run, root):
    rows = [image_row(["a"], "say"), image_row(A, "say")]
    assert run(rows, status=3) == 1
    assert "no --media-root" in read_rows(run.out)[0]["error"]["message"]
    assert run(rows, "--media-root", root, status=3) == 0
    assert "No such file" in read_rows(run.out)[0]["error"]["message"]
    assert run(rows, "--media-root", root, status=3) == 0 and "already run" in run.said


def test_an_unfinished_run_does_not_go_on_with_an_image_that_has_changed(run, root):
    (root / "a").write_bytes(A)
    rows = [image_row(["a"], f"say {n}") for n in range(3)]
    run.commands.stop_after = 1
    run(rows, "--media-root", root, status=1)
    (root / "a").write_bytes(B)
    assert run(rows, "--media-root", root) == 3


def test_check_takes_the_options_for_images(run, root, sandbox, vision_model):
    (root / "a").write_bytes(A)
    (table := sandbox.folder / "in.csv").write_text("page\na\n")
    options = "--template", "say", "--image-column", "page", "--media-root", root
    model = "--model", vision_model("qwen3_vl")
    status, said = run.commands("check", table, *options, *model, "--media-host", "127.0.0.1")
    assert status == 0 and "images: 1, with 6 of the prompt tokens" in said


@pytest.mark.parametrize("cell", ['["a, b", "c"]', "['a, b', 'c']", "['a, b'\n 'c']"])
def test_a_cell_of_text_may_spell_a_list_as_json_python_or_numpy_does(cell):
    parts = image_parts([cell, "[]", "[1].png"], "page", for_responses=True)
    assert [part["image_url"] for part in parts] == ["a, b", "c", "[1].png"]


def test_a_name_in_such_a_list_may_have_an_apostrophe():
    parts = image_parts([str(["a", "it's"])], "page", for_responses=True)
    assert [part["image_url"] for part in parts] == ["a", "it's"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_cell_of_text_may_hold_a_file_in_base64_alone_or_in_a_data_sets_struct(format):
    file = picture(8, 8, format=format)
    encoded = base64.b64encode(file).decode()
    struct = {"bytes": encoded, "path": "gone.png"}
    for cell in (encoded, str([encoded]), json.dumps(struct), json.dumps([struct])):
        assert image_parts([cell], "page", True) == image_parts([file], "page", True)


def test_a_mistyped_root_shows_before_the_model_loads(run, root):
    run([image_row(["a"])], "--media-root", root / "absent", status=2)
    assert "is not a folder" in run.said


@pytest.mark.parametrize(
    "cells",
    [
        ["a", data_url(B), ""],
        [A, B, None],
        [{"bytes": None, "path": "a"}, {"bytes": B, "path": "absent"}, None],
        [["a"], [data_url(B)], []],
    ],
    ids=["text", "bytes", "data set", "lists"],
)
@pytest.mark.parametrize("url", ["/v1/chat/completions", "/v1/responses"])
def test_a_column_of_images_goes_with_the_message(run, root, sandbox, cells, url):
    (root / "a").write_bytes(A)
    table = pa.table({"Page": cells, "logo": [C, None, None], "ask": ["who", "why", "what"]})
    pq.write_table(table, source := sandbox.folder / "in.parquet")
    run.out = sandbox.folder / "out.parquet"
    options = "--template", "{{ ask }}", "--media-root", root, "--set", f"url={url}"
    run(source, *options, "--image-column", "page", "--image-column", "logo", status=3)
    out, [job] = pq.read_table(run.out), run.commands.store.jobs()
    assert out.select(range(3)).to_pylist() == table.to_pylist()
    assert "has no image in 'page', 'logo'" in out["error"][2].as_py()
    first, second = (run.commands.store.row(job.id, f"row-{n}").payload.requests[0] for n in (1, 2))
    assert [part.get("text") for part in first.prompt.messages[0]["content"]] == [None, None, "who"]
    digests = [image.digest for image in first.prompt.images + second.prompt.images]
    assert digests == [sha256(data).digest() for data in (A, C, B)]
