"""`--shard` and `merge`."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from protocol.config import Config
from splitbatch._cli.source import open_source
from splitbatch._tables.formats import read_table
from splitbatch._tables.options import JobOptions, Layout
from splitbatch._tables.shards import COLUMN, Shard
from tests.cluster import completions, read_rows, texts
from tests.splitbatch.cli.in_process import Commands, Runs

TABLE = f'id,text,{COLUMN}\n007,"=1+1",a\n008,"two\nlines",b\n,NA,c\n010,too,many,cells\n011,é,e\n'
TEMPLATE = "--template", "{{ text }}"


@pytest.fixture
def run(sandbox, tiny_model):
    return Runs(sandbox, tiny_model)


@pytest.fixture
def shards(run, sandbox):
    def shards(rows, count, *options, suffix="jsonl", only=None):
        """Each has a home of its own. Returns their files."""
        paths = [sandbox.folder / f"part-{index}.{suffix}" for index in range(count)]
        for index in range(count) if only is None else only:
            run.commands = Commands(sandbox.folder / f"home-{index}")
            run(rows, *options, "--shard", f"{index}/{count}", "-o", paths[index], status=None)
        return paths

    return shards


@pytest.fixture
def merge(sandbox):
    def merge(parts, *options, name="merged.jsonl", status=0):
        out = sandbox.folder / name
        ended, said = Commands(sandbox.home)("merge", *parts, "-o", out, *options)
        assert (ended, out.exists()) == (status, not status), said
        return said if status else out

    return merge


def cells(sandbox, path):
    with open_source(Config(home=str(sandbox.home)), str(path), JobOptions()) as source:
        table = read_table(source.files, Layout(), 1 << 30).read_all()
    return table.schema, table.to_pylist()


def test_shards_are_disjoint_even_and_complete():
    for total in range(1, 30):
        for count in range(1, 12):
            parts = [Shard(index, count, total, "").indices for index in range(count)]
            assert [row for part in parts for row in part] == list(range(total))
            assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_batch_rows_come_together_as_one_job_would_write_them(run, sandbox, shards, merge):
    rows = [{"prompt": f"\u2028{n}"} for n in range(6)] + [{"prompt": ""}]
    parts = shards(rows, 3)
    assert [len(read_rows(part)) for part in parts] == [3, 2, 2]
    run(rows, status=3)
    merged, whole = read_rows(merge(parts[::-1])), read_rows(run.out)
    assert texts(merged[:6]) == texts(whole[:6])
    for one, other in zip(merged, whole, strict=True):
        assert list(one) == list(other)
        assert (one["custom_id"], one["error"]) == (other["custom_id"], other["error"])
    run(rows, "-o", sandbox.folder / "whole.parquet", status=3)
    as_table = merge([sandbox.folder / "part-*.jsonl"], name="merged.parquet")
    assert cells(sandbox, as_table) == cells(sandbox, sandbox.folder / "whole.parquet")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "jsonl.zst"])
def test_a_table_comes_together_as_one_job_would_write_it(run, sandbox, shards, merge, suffix):
    (table := sandbox.folder / "in.csv").write_text(TABLE)
    parts = shards(table, 6, *TEMPLATE, suffix=suffix)  # one more than it has rows
    run(table, *TEMPLATE, "-o", whole := sandbox.folder / f"whole.{suffix}", status=3)
    assert cells(sandbox, merge(parts, name=f"merged.{suffix}")) == cells(sandbox, whole)
    as_csv = cells(sandbox, merge(parts[:5], name="other.csv"))[1]
    assert [(row["id"], row["text"]) for row in as_csv[:2]] == [
        ("007", "'=1+1"),
        ("008", "two\nlines"),
    ]


def test_columns_that_only_some_shards_have_are_filled_in(sandbox, merge):
    marks = [[f"row {n + 1}/2 shard {n}/2 input x"] for n in range(2)]
    first = {"answer": ["a"], "error": ["e"], COLUMN: marks[0]}
    second = {"answer": [["b", "c"]], "reasoning": ["r"], "error": ["f"], COLUMN: marks[1]}
    for name, columns in (("0.parquet", first), ("1.parquet", second)):
        pq.write_table(pa.table(columns), sandbox.folder / name)
    merged = pq.read_table(merge(sandbox.folder.glob("*.parquet"), name="merged.parquet"))
    assert list(merged.to_pydict().items()) == [
        ("answer", [["a"], ["b", "c"]]),
        ("reasoning", [None, "r"]),
        ("error", ["e", "f"]),
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_parts_that_do_not_make_the_whole_are_refused(run, sandbox, shards, merge, suffix):
    parts = shards(completions(9), 3, suffix=suffix)
    assert "missing: shard 0/3, 2/3" in merge(parts[1:2], status=2)
    assert "are both shard 1/3" in merge([*parts, parts[1]], status=2)
    assert "one of the parts" in Commands(sandbox.home)("merge", *parts, "-o", parts[0])[1]
    *start, one, two = parts[2].read_bytes().splitlines(keepends=True)
    for lines, cause in [
        ([one], "has 2 rows, and shard 2/3 should have 3"),
        ([two, one], "does not have row 8 of the input in its place"),
        ([one, two[:50]], "does not have row 9"),
        ([one, two, two], "does not have row 10"),
    ]:
        parts[2].write_bytes(b"".join(start + lines))
        assert cause in merge(parts, status=2)
    parts[2].write_bytes(b"")
    assert "missing: shard 2/3" in merge(parts, status=2)
    shards(completions(9), 3, "--limit", 1, suffix=suffix, only=[2])
    assert "is not the output of a shard" in merge(parts, status=2)


def test_a_part_that_is_left_from_another_job_is_refused(sandbox, shards, merge, tiny_model):
    parts = shards(completions(4), 2)
    shards(completions(5), 2, only=[1])
    assert "2 shards of 4 rows, and 2 shards of 5 rows" in merge(parts, "--allow-mixed", status=2)
    shards(completions(4), 2, "--set", "top_k=1", only=[1])
    assert "different inputs or options" in merge(parts, status=2)
    for setting in ("--dtype", "bfloat16"), ("--max-model-len", 64):
        shards(completions(4), 2, *setting, only=[1])
        assert "settings such as --dtype" in merge(parts, status=2)
    shards(completions(4), 2, "--max-sequences", 3, only=[1])
    merge(parts, name="alike.jsonl")
    shards(completions(4), 2, "--weights", "random", only=[1])
    assert "different models" in merge(parts, status=2)
    assert len(read_rows(merge(parts, "--allow-mixed"))) == 4


def test_a_shard_reuses_its_own_answers_and_its_pilots(run):
    rows = completions(20)
    assert run(rows, "--shard", "1/2", "--sample", 2) == 2
    assert "estimate for all 10 rows" in run.said
    assert run(rows, "--shard", "1/2") == 8
    assert run([{"prompt": "first"}, *rows, {"prompt": "last"}], "--shard", "1/2") == 1


def test_submitted_shards_can_be_merged(cluster, sandbox, merge):
    rows, commands = sandbox.write_rows("in.jsonl", completions(3)), Commands(cluster.sandbox.home)
    for index in range(2):
        job = commands("submit", rows, "--shard", f"{index}/2")[1].strip()
        cluster.client.wait(job)
        commands("results", job, "-o", sandbox.folder / f"part-{index}")
    merged = read_rows(merge(sandbox.folder.glob("part-*")))
    assert [row["custom_id"] for row in merged] == ["r0", "r1", "r2"]
    assert "this shard has no rows" in commands("submit", rows, "--shard", "3/4")[1]


def test_a_shard_does_not_replace_another_of_its_job(run):
    run(completions(4), "--shard", "0/2")
    first = run.out.read_bytes()
    assert run(completions(4), "--shard", "1/2", status=2) == 0
    assert "holds shard 0/2" in run.said
    run.out.unlink()
    coordinate = run.commands.coordinate

    def beside_the_first(*job):
        run.out.write_bytes(first)
        coordinate(*job)

    run.commands.coordinate = beside_the_first
    assert run(completions(4), "--shard", "1/2", status=1) == 2
    assert "the rows are kept" in run.said and run.out.read_bytes() == first
    run(completions(4), "--shard", "1/2", "--fresh")
    assert run.out.read_bytes() != first


def test_parts_with_vectors_of_different_sizes_are_merged(sandbox, merge):
    parts = [sandbox.folder / f"{index}.parquet" for index in range(3)]
    for index, size in enumerate([2, 3, 2]):
        vectors = pa.array([[0.5] * size], pa.list_(pa.float32(), size))
        mark = f"row {index + 1}/3 shard {index}/3 input a"
        pq.write_table(pa.table({"embedding": vectors, COLUMN: [mark]}), parts[index])
    merged = pq.read_table(merge(parts, name="merged.parquet"))
    assert list(map(len, merged["embedding"].to_pylist())) == [2, 3, 2]
