"""Pattern files, and the search that writes them."""

import json
from statistics import fmean

import pytest
import torch
from msgspec.structs import replace

from model_runtime.step.chunks import Chunk
from model_specs.load import load_spec
from model_specs.sparse_patterns import encode_patterns, load_patterns
from prefill_workers.pattern_budget import Outcome, allocate, frontier
from prefill_workers.pattern_search import choose, read_outcomes
from prefill_workers.pattern_trial import Trial, candidates
from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._cli.runs.saved_run import SavedRun
from splitbatch._worker.search import search
from tests.cluster import completions
from tests.model_runtime.sparse import oracle, reference
from tests.tiny_models import CORPUS
from tokenization.tokenizer import Tokenizer

LAYER = {
    "3": ["vertical_and_slash", 1000, 6096, 0.96],
    "0": ["stream_llm", 100, 800, 1],
    "1": ["block_sparse", 8, 1, 0.5],
    "2": ["block_sparse", 8, 64, 0.5],
}


def loaded(model, path):
    config = Config(model=str(model), sparse_patterns=str(path))
    return load_patterns(config, load_spec(config))


def test_sizes_mean_what_they_mean_in_minference(tiny_model, tmp_path):
    (tmp_path / "p").write_text(json.dumps([LAYER, LAYER]))
    sizes = [(p.columns, p.diagonals, p.blocks) for p in loaded(tiny_model, tmp_path / "p")[1]]
    assert sizes == [(100, 800, 0), (0, 0, 100), (0, 0, 8), (1000, 6096, 0)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read the sparse patterns .*No such file"),
        ("[{", "not valid JSON"),
        (LAYER, "not a list with an object"),
        ([LAYER], "has 1 layers, but the model has 2"),
        ([LAYER, {"0": LAYER["0"]}], "layer 1 .* lacks head 1"),
        ([LAYER | {"4": LAYER["0"]}, LAYER], "layer 0 .* has head 4, .* 0 to 3"),
        ([LAYER, LAYER | {"2": ["flex", 1, 1, 1]}], "head 2 in layer 1 .*'flex'"),
        ([LAYER, LAYER | {"2": ["stream_llm", -1, 1, 1]}], "head 2 in layer 1 .*>= 0"),
        ([LAYER, LAYER | {"x": LAYER["0"]}], "head x in layer 1"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tiny_model, tmp_path, content, words):
    if content is not None:
        (tmp_path / "p").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UsageError, match=words):
        loaded(tiny_model, tmp_path / "p")


def test_a_run_resumes_only_under_the_same_sparse_settings(sandbox, tiny_model):
    rows = sandbox.write_rows("in.jsonl", completions(1))
    dense = Config(model=str(tiny_model), home=str(sandbox.home))

    def owner(name, patterns=oracle.PATTERNS, **settings):
        file = oracle.write_patterns(sandbox.folder / name, patterns)
        return SavedRun(replace(dense, sparse_patterns=file, **settings), rows, "out").owner

    assert owner("a") == owner("b")
    owners = owner("a"), owner("a", oracle.PATTERNS[::-1]), owner("a", sparse_min_tokens=5)
    assert len({*owners, SavedRun(dense, rows, "out").owner}) == 4


def test_the_search_keeps_to_its_budget_and_gives_one_file_at_tp_1_and_2(sandbox, tiny_model):
    text = " ".join(f"{n} {CORPUS[n % 3]}" for n in range(20))
    (sandbox.folder / "text").write_text(text)
    options = ("--model", tiny_model, "--text", "text", "--budget", 0.7, "--prefill-chunk", 256)
    sandbox.run("sparse-search", *options, "--tp", 2, "-o", "patterns.json")
    ids, file = Tokenizer(tiny_model).encode(text), sandbox.folder / "patterns.json"
    alone = Placement(group="", role="prefill", devices=("cpu",))
    found = search(Config(model=str(tiny_model), prefill_chunk=256), alone, ids, 0.7, print)
    assert file.read_bytes() == encode_patterns(found.layers)

    patterns, checked = loaded(tiny_model, file), []

    def check(layer, head, q, k, mask):
        causal = reference.distances(q, k) >= 0
        kept = float(reference.weights(q, k, causal)[mask].sum() / len(q))
        assert kept == pytest.approx(patterns[layer][head].score, abs=1e-3)
        checked.append(float(mask.sum() / causal.sum()))
        return causal

    oracle.logprobs(oracle.load(tiny_model), ids, [], 256, patterns, tail=0, watch=check)
    assert len(checked) == 8
    assert fmean(checked) == pytest.approx(found.share)
    assert 0.68 < found.share <= 0.7 < max(checked)


def test_the_search_tells_the_three_kinds_of_head_apart():
    torch.manual_seed(0)
    length, size, budget = 1536, 64, 0.4
    positions = torch.arange(length)
    k = torch.randn(3, length, size, dtype=torch.float64)
    k[2] = torch.randn(length // 64, size).repeat_interleave(64, 0)
    wanted = [
        (positions - torch.randint(150, (length,)) - 70 * (positions % 128 < 64)),  # a window
        torch.where(positions % 2 == 0, positions - 700, 45),  # a diagonal and a column
        (torch.rand(length // 128) * positions[::128]).long().repeat_interleave(128),  # a block
    ]
    q = torch.stack([3 * k[h, at.clamp(min=0)] for h, at in enumerate(wanted)], dim=1)
    cache = k.view(3, -1, 64, size).transpose(0, 1).expand(2, -1, -1, -1, -1)
    tried = candidates(length, budget)
    trial = Trial(tried, torch.eye(3 * size, dtype=q.dtype), 3)
    trial(Chunk(q, cache, torch.arange(length // 64), length))
    layer = [frontier(read_outcomes(tried, head)) for head in trial.results(1)]
    kinds = [pattern.kind for pattern in choose([layer], length, budget).layers[0]]
    assert kinds == ["stream_llm", "vertical_and_slash", "block_sparse"]


def test_harm_is_the_error_that_a_head_adds_to_the_residual_stream():
    torch.manual_seed(0)
    length, size, cut, residual = 1024, 16, 333, 5.0
    q, k, v = torch.randn(3, length, size, dtype=torch.float64)
    # Two heads attend alike, but the model listens to the second far more.
    projection = torch.randn(24, 2, size, dtype=torch.float64) * torch.tensor([[1], [10]])
    tried = [reference.a_shape(4, 20), reference.vertical_slash(90, 120), reference.block_sparse(5)]
    trial = Trial(tried, projection.flatten(1), 2)
    cache, table = torch.stack([k, v]).view(2, -1, 1, 64, size), torch.arange(length // 64)
    causal = reference.distances(q, k) >= 0
    masks = causal.repeat(len(tried), 1, 1)
    for start, end in (0, cut), (cut, length):
        trial(Chunk(q[start:end, None].expand(-1, 2, -1), cache, table, end))
        for mask, pattern in zip(masks, tried, strict=True):
            mask[start:end, :end] = reference.mask(pattern, q[start:end], k[:end])
    dense = reference.weights(q, k, causal)
    for head, results in enumerate(trial.results(residual).tolist()):
        for mask, (pairs, lost, harm) in zip(masks, results, strict=True):
            error = (reference.weights(q, k, mask) - dense) @ v @ projection[:, head].T / residual
            assert pairs == mask.sum()
            assert lost == pytest.approx(float(dense[~mask].sum() / length), abs=1e-7)
            assert harm == pytest.approx(float(error.square().sum() / length), rel=0.3)


def outcomes(*rows):
    return [Outcome(reference.a_shape(1, 1), *row) for row in rows]


def test_a_frontier_drops_what_keeps_no_more_mass_than_something_as_cheap():
    found = frontier(outcomes((30, 0.1, 0), (10, 0.5, 0), (10, 0.4, 9), (20, 0.4, 0), (40, 0.2, 0)))
    assert found == outcomes((10, 0.4, 9), (30, 0.1, 0))


@pytest.mark.parametrize(
    ("budget", "spent"),
    [(3, [1, 1, 1]), (9, [5, 1, 3]), (12, [1, 10, 1]), (14, [1, 10, 3]), (99, [5, 10, 3])],
)
def test_the_budget_goes_where_it_undoes_the_most_harm(budget, spent):
    harms = [
        {1: 2, 5: 0, 10: 0},  # gains nothing after 5
        {1: 100, 5: 99, 10: 0},  # gains little until it has 10
        {1: 3, 3: 0},
    ]
    frontiers = [outcomes(*((n, 1 / n, harm) for n, harm in head.items())) for head in harms]
    assert [outcome.pairs for outcome in allocate(frontiers, budget)] == spent


def test_a_budget_that_no_pattern_can_meet_is_refused():
    with pytest.raises(UsageError, match=r"--budget 0.1 is too small for a text of 500 tokens"):
        candidates(500, 0.1)


@pytest.mark.parametrize(
    ("text", "budget", "words"),
    [(b"\xff\xfe", 0.5, "is not UTF-8"), (b" ", 0.5, "has no text"), (b"a", 40, "at most 1")],
)
def test_the_command_refuses_bad_input(sandbox, tiny_model, text, budget, words):
    (sandbox.folder / "text").write_bytes(text)
    options = ("--model", tiny_model, "--text", "text", "--budget", budget, "-o", "patterns.json")
    assert words in sandbox.run("sparse-search", *options, status=2).stderr
    assert not (sandbox.folder / "patterns.json").exists()
