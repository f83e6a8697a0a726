"""Tables through `run`, `check`, `submit` and `results`."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import pytest

from splitbatch.client import Client
from tests.cluster import completions
from tests.splitbatch.tables.samples import (
    HEADER,
    RECORDS,
    TEXTS,
    as_csv,
    as_jsonl,
    as_parquet,
    as_xlsx,
    read_back,
)

CHECKOUT = Path(__file__).parents[3]
ASK = "--template", "{{ text }}"
ANSWER_COLUMNS = ["answer", "finish_reason", "prompt_tokens", "completion_tokens", "error"]


@pytest.fixture(autouse=True)
def table(tmp_path):
    (tmp_path / "in.csv").write_bytes(as_csv().encode())


@pytest.mark.parametrize(
    "out", ["o.parquet", "o.csv", "o.tsv", "o.xlsx", "o.jsonl", "o.jsonl.gz", "o.csv.zst", "o.txt"]
)
def test_a_table_comes_out_with_its_columns_and_the_answers(tmp_path, run, out):
    run("in.csv", out, *ASK)
    rows = read_back(tmp_path / out)
    assert list(rows[0]) == HEADER + ANSWER_COLUMNS
    assert [{name: row[name] or "" for name in HEADER} for row in rows] == RECORDS
    assert [(row["answer"], int(row["prompt_tokens"])) for row in rows] == [(t, 5) for t in TEXTS]


@pytest.mark.parametrize("out", ["o.gz", "o.jsonl.zst"])
def test_batch_rows_are_packed_as_the_name_says(tmp_path, run, out):
    (tmp_path / "in.jsonl").write_text(as_jsonl(completions(2)))
    run("in.jsonl", out)
    assert [row["response"]["status_code"] for row in read_back(tmp_path / out)] == [200, 200]


def test_batch_rows_give_a_table_with_their_ids(tmp_path, run):
    (tmp_path / "in.jsonl").write_text(as_jsonl(completions(2)) + "{broken\n")
    run("in.jsonl", "o.parquet", status=3)
    rows = read_back(tmp_path / "o.parquet")
    assert list(rows[0]) == ["custom_id", *ANSWER_COLUMNS]
    expected = [("r0", "0 the river runs"), ("r1", "1 the river runs"), (None, None)]
    assert [(row["custom_id"], row["answer"]) for row in rows] == expected


def test_a_failed_row_keeps_its_place_and_results_can_pick_it(tmp_path, run, commands):
    (tmp_path / "in.csv").write_text("n\n4\n0\n2\n")
    run("in.csv", "o.parquet", "--template", "{{ 8 // (n | int) }}", status=3)
    rows = read_back(tmp_path / "o.parquet")
    assert [(row["n"], row["answer"]) for row in rows] == [("4", "2"), ("0", None), ("2", "4")]
    assert rows[1]["error"].startswith("template_error: --template failed: integer division")
    [job] = commands.store.ids()
    commands("results", job, "-o", "again.parquet")
    commands("results", job, "-o", "failed.jsonl", "--failed")
    commands("results", job, "-o", "raw.jsonl", "--failed", "--raw")
    assert read_back(tmp_path / "again.parquet") == rows
    assert read_back(tmp_path / "failed.jsonl") == [rows[1]]
    assert [row["custom_id"] for row in read_back(tmp_path / "raw.jsonl")] == ["row-2"]


def test_an_interrupted_table_resumes_and_shows_its_present_columns(tmp_path, run, commands):
    commands.stop_after = 2
    run("in.csv", "o.csv", *ASK, status=1)
    assert not (tmp_path / "o.csv").exists()
    commands("results", *commands.store.ids(), "-o", "part.csv")
    part = read_back(tmp_path / "part.csv")
    assert len(part) == 2 and all(row["answer"] == row["text"] for row in part)
    for note in ("edited", "again"):
        (tmp_path / "in.csv").write_bytes(as_csv().replace("NA", note).encode())
        run("in.csv", "o.csv", *ASK)
        assert (read_back(tmp_path / "o.csv")[0]["note"], commands.computed) == (note, 3)


def test_a_damaged_copy_of_the_table_is_named_and_then_replaced(tmp_path, run, commands):
    run("in.csv", "o.csv", *ASK)
    [job] = commands.store.ids()
    content = bytearray(commands.store.table(job).read_bytes())
    content[40] ^= 1
    commands.store.table(job).write_bytes(content)
    status, said = commands("results", job, "-o", "p.csv")
    assert status == 1 and "copy of its table is damaged" in said
    run("in.csv", "o.csv", *ASK)
    assert commands("results", job, "-o", "p.csv")[0] == 0


@pytest.mark.parametrize("source", ["data", "data/**/*.csv"])
def test_the_files_of_a_folder_or_a_glob_are_one_table(tmp_path, run, source):
    (tmp_path / "data/more").mkdir(parents=True)
    files = {"2.csv": "id,text\n1,a", "10.csv": "text,id\nb,2", "more/1.csv": "id,text\n3,c"}
    (tmp_path / "data/_temporary").mkdir()
    files |= {"_temporary/1.csv": "id,text\n9,z"}
    for name, text in (files | {"_SUCCESS": "", ".1.csv": "x", "README.md": "x"}).items():
        (tmp_path / "data" / name).write_text(text)
    run(source, "o.csv", *ASK)
    rows = read_back(tmp_path / "o.csv")
    assert [row["id"] + row["answer"] for row in rows] == ["1a", "2b", "3c"]
    assert "it is the input" in run(source, "data/10.csv", *ASK, status=2)
    assert "would read it as input" in run(source, "data/more/new.csv", *ASK, status=2)
    run(source, "data/_new.csv", *ASK)
    (tmp_path / "data/4.csv").write_text("id,words\n4,d")
    assert "data/4.csv has the columns 'id', 'words'" in run(source, "o.csv", *ASK, status=2)


@pytest.mark.parametrize(
    "option",
    ["--template=@own", "--system=@own", "--choices=@own", "--schema=own", "--schema=@own"],
)
def test_no_output_replaces_a_file_that_an_option_reads(tmp_path, run, option):
    (tmp_path / "in.csv").write_text("text\na")
    (tmp_path / "own").write_text("{\n}")
    for out, *report in (["./own"], ["o.csv", "--report", "own"]):
        assert "it is read by an option" in run("in.csv", out, *ASK, option, *report, status=2)
    assert (tmp_path / "own").read_text() == "{\n}"


def test_results_never_replace_the_jobs_own_table(tmp_path, run, commands):
    (tmp_path / "in.csv").write_text("text\na")
    run("in.csv", "o.csv", *ASK)
    [job] = commands.store.ids()
    status, said = commands("results", job, "-o", "in.csv", "--failed")
    assert status == 2 and "it is the job's input" in said
    assert (tmp_path / "in.csv").read_text() == "text\na"


def test_kept_answers_have_their_table_if_the_model_does_not_load(tmp_path, run, commands):
    (tmp_path / "in.csv").write_text("text\na")
    run("in.csv", "o.csv", *ASK)
    (tmp_path / "in.csv").write_text("text\nb\na")
    commands._launch = Mock(side_effect=KeyboardInterrupt)
    run("in.csv", "o.csv", *ASK, status=1)
    commands("results", next(commands.store.jobs()).id, "-o", "kept.csv")
    assert [(row["text"], row["answer"]) for row in read_back(tmp_path / "kept.csv")] == [
        ("a", "a")
    ]


def test_a_folder_of_batch_files_is_one_job(tmp_path, run):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.jsonl").write_text('{"prompt": "a"}\n')
    (tmp_path / "data/b.json").write_text('[{"prompt": "b"},\n{"prompt": }]')
    run("data", "o.csv", status=3)
    a, b, broken = read_back(tmp_path / "o.csv")
    assert [a["custom_id"], a["answer"], b["custom_id"], b["answer"]] == [
        "row-1",
        "a",
        "row-2",
        "b",
    ]
    assert "data/b.json, line 2" in broken["error"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", as_csv().encode()), ("t.parquet", as_parquet()), ("t.xlsx", as_xlsx())],
    ids=["csv", "parquet", "xlsx"],
)
def test_a_table_without_a_template_is_shown_a_command_that_works(tmp_path, run, name, content):
    (tmp_path / name).write_bytes(content)
    said = run(name, "o.csv", status=2)
    assert "the columns 'id', 'text', 'note'" in said
    _, _, source, _, out, _, _, *template = shlex.split(said.partition("as in: ")[2])
    run(source, out, *template)
    assert read_back(tmp_path / out)[0]["answer"].endswith(TEXTS[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.csv", "o.csv", "--template", "{{ txt }}"], "columns are 'id', 'text', 'note'"),
        (["in.csv", "in.csv", *ASK], "it is the input"),
        (["in.csv", "o.csv", *ASK, "--set", "temperature"], "takes FIELD=VALUE"),
        (["in.csv", "o.csv", *ASK, "--set", "temprature=0"], "did you mean temperature"),
        (["in.csv", "o.csv", *ASK, "--set", "temperature=hot"], "temperature cannot be 'hot'"),
        (["in.csv", "o.csv", *ASK, "--schema", "in.csv"], "--schema is not valid JSON"),
        (["in.csv", "o.csv", *ASK, "--choices", ""], "one or more strings"),
        (["in.csv", "o.csv", *ASK, "--choices", "a", "--schema", "{}"], "one constraint"),
        (["in.csv", "o.csv", *ASK, "--delimiter", "::"], "one character"),
        (["in.csv", "o.csv", *ASK, "--sheet", "a"], "--sheet does not apply to a csv file"),
        (["in.csv", "o.csv", "--template", "@absent"], "cannot read absent"),
        (["*.tsv", "o.csv", *ASK], "cannot read *.tsv"),
        (["nowhere://x/in.csv", "o.csv", *ASK], "cannot read nowhere://x/in.csv"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_loads(run, arguments, cause):
    said = run(*arguments, status=2)
    assert cause in said and "loading" not in said


def test_what_xlsx_cannot_hold_is_refused_and_nothing_is_lost(tmp_path, run, commands):
    (tmp_path / "in.csv").write_text("text\n" + "a" * 32_768)
    said = run("in.csv", "o.xlsx", *ASK, status=2)
    assert "32,767 characters in a cell, and 'text' in row 1" in said and "loading" not in said
    (tmp_path / "in.csv").write_text("text\n" + "a" * 20_000)
    said = run("in.csv", "o.xlsx", "--template", "{{ text }}{{ text }}", status=1)
    assert "'answer' in row 1" in said and not (tmp_path / "o.xlsx").exists()
    commands("results", *commands.store.ids(), "-o", "o.csv")
    assert read_back(tmp_path / "o.csv")[0]["answer"] == "a" * 40_000


@pytest.mark.parametrize("out", ["o.parquet", "o.xlsx", "o.csv.gz", "o.zst"])
def test_a_full_disk_is_named_in_any_format(tmp_path, run, out):
    (tmp_path / out).symlink_to("/dev/full")
    assert f"cannot write {out}: No space left" in run("in.csv", out, *ASK, status=1)


def test_urls_are_read_and_written(run):
    import fsspec

    memory = fsspec.filesystem("memory")
    memory.pipe({"/urls/in/a.parquet": as_parquet(), "/urls/in/_b.parquet": b""})
    for source in ("in", "in/*.parquet", "in/a.parquet"):
        run(f"memory://urls/{source}", "memory://urls/o.jsonl", *ASK)
        rows = map(json.loads, memory.cat("/urls/o.jsonl").splitlines())
        assert [row["answer"] for row in rows] == TEXTS
        memory.rm("/urls/o.jsonl")
    assert "it is the input" in run("memory://urls/in", "memory://urls/in/a.parquet", status=2)
    assert "it is a folder" in run("in.csv", "memory://urls/in", *ASK, status=2)
    assert memory.find("/urls") == ["/urls/in/_b.parquet", "/urls/in/a.parquet"]


def test_check_shows_the_first_prompt_as_the_model_reads_it(tmp_path, commands, tiny_model):
    (tmp_path / "ask.txt").write_text("Rate: {{ text }}\n")
    check = ["check", "in.csv", "--model", tiny_model, "--template", "@ask.txt"]
    check += ["--system", "You rate {{ id }}.", "--set", "max_tokens=7"]
    report = json.loads(commands(*check, "--json")[1])
    assert (report["rows"], report["max_completion_tokens"]) == (3, 21)
    assert 0 < report["first_prompt"].index("You rate 007.") < report["first_prompt"].index("Où")
    status, said = commands(*check)
    assert status == 0 and said.startswith("first prompt:") and f"Rate: {TEXTS[0]}" in said


def test_a_submitted_table_comes_back_on_another_machine(tmp_path, cluster, commands, monkeypatch):
    monkeypatch.setenv("SPLITBATCH_URL", cluster.url)
    monkeypatch.setenv("SPLITBATCH_API_KEY", cluster.key)
    (tmp_path / "in.csv").write_bytes(as_csv().encode() + b"too,many,cells,here")
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    options = "--schema", json.dumps(schema), "--set", "n=2", "--set", "max_tokens=200"
    job = commands("submit", "in.csv", *ASK, *options)[1].strip()
    cluster.client.wait(job)
    assert commands("results", job, "-o", "o.parquet")[0] == 0
    *rows, failed = read_back(tmp_path / "o.parquet")
    assert [{name: row[name] for name in HEADER} for row in rows] == RECORDS
    for row in rows:
        assert len(row["answer"]) == 2
        assert row["answer.ok"] == [json.loads(answer)["ok"] for answer in row["answer"]]
    commands("results", job, "-o", "failed.parquet", "--failed")
    assert read_back(tmp_path / "failed.parquet") == [failed] and "4 cell(s)" in failed["error"]

    cluster.client.wait(plain := cluster.client.submit(completions(1)))
    commands("results", plain, "-o", "plain.csv")
    assert [row["custom_id"] for row in read_back(tmp_path / "plain.csv")] == ["r0"]


@pytest.mark.parametrize("options", [(), ("--raw",), ("--failed",)])
def test_results_replaces_no_input_from_any_folder(tmp_path, run, commands, monkeypatch, options):
    (tmp_path / "parts").mkdir()
    (tmp_path / "in.csv").rename(tmp_path / "parts/in.csv")
    run("parts", "o.csv", *ASK, "--limit", 1)
    [job] = commands.store.ids()
    monkeypatch.chdir(tmp_path / "parts")
    status, said = commands("results", job, "-o", "in.csv", *options)
    assert status == 2 and "it is the job's input" in said
    assert commands("results", job, "-o", "../o.csv", *options)[0] == 0


def test_submit_leaves_no_job_without_its_table_and_names_another_model(
    tmp_path, cluster, commands, monkeypatch
):
    monkeypatch.setenv("SPLITBATCH_URL", cluster.url)
    monkeypatch.setenv("SPLITBATCH_API_KEY", cluster.key)
    with patch.object(Client, "_wait_for_intake", side_effect=KeyboardInterrupt):
        assert commands("submit", "in.csv", *ASK)[0] == 130
    assert cluster.client.jobs() == []
    monkeypatch.setenv("SPLITBATCH_MODEL", "other")
    assert "and not on other" in commands("submit", "in.csv", *ASK, "--set", "max_tokens=1")[1]
    [job] = (batch["id"] for batch in cluster.client.jobs())
    cluster.client.wait(job)
    assert commands("results", job, "-o", "in.csv")[0] == 2


def test_a_job_of_plain_rows_never_imports_pyarrow(tmp_path, tiny_model):
    (tmp_path / "in.jsonl").write_text(as_jsonl(completions(2)))
    script = (
        "import pathlib, sys; from tests.splitbatch.cli.in_process import Commands\n"
        "folder, model = pathlib.Path(sys.argv[1]), sys.argv[2]\n"
        "run = 'run', folder / 'in.jsonl', '-o', folder / 'o.jsonl', '--model', model\n"
        "print(Commands(folder / 'home')(*run)[0], *{'pyarrow', 'fsspec'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, tmp_path, tiny_model]
    assert subprocess.check_output(command, text=True, cwd=CHECKOUT).split() == ["0"]
