"""/tokenize, /detokenize and `check`, against transformers' tokenizer."""

import random
import time

import pytest

from jobs.validation.check import check
from jobs.validation.shared_prefixes import SharedPrefixes
from protocol.config import Config
from protocol.errors import UsageError
from tests.jobs.api.harness import chat_ids, jsonl, refusal

TEXT = " the river 🦜 鬱\n"
MESSAGES = [{"role": "system", "content": "be brief"}, {"role": "user", "content": TEXT}]


@pytest.fixture
def check_file(tmp_path, fussy_model):
    def run(content, **settings):
        (tmp_path / "input").write_bytes(content)
        return check(Config(model=str(fussy_model), **settings), tmp_path / "input")

    return run


def test_text_is_tokenized_and_comes_back(idle_api, oracle):
    ids = oracle.encode(TEXT)
    assert idle_api.http.post("/tokenize", json={"model": "any", "prompt": TEXT}).json() == {
        "count": len(ids),
        "max_model_len": 1024,
        "tokens": ids,
        "token_strs": None,
    }
    assert idle_api.client.detokenize(ids) == oracle.bos_token + TEXT
    assert (idle_api.client.tokenize(""), idle_api.client.detokenize([])) == ([0], "")
    body = {"prompt": "the river", "return_token_strs": True, "add_special_tokens": False}
    assert "".join(idle_api.http.post("/tokenize", json=body).json()["token_strs"]) == "the river"


def test_tokenizer_info_names_tokens_that_tokenize_to_their_ids(idle_api, oracle):
    """As lm-eval finds the ids of BOS and EOS."""
    info = idle_api.http.get("/tokenizer_info").json()
    assert (info["chat_template"], info["unk_token"]) == (oracle.chat_template, oracle.unk_token)
    for name in ("bos_token", "eos_token"):
        body = {"prompt": info[name], "add_special_tokens": False}
        ids = idle_api.http.post("/tokenize", json=body).json()["tokens"]
        assert (info[name], ids) == (getattr(oracle, name), [getattr(oracle, f"{name}_id")])


def test_messages_go_through_the_chat_template(idle_api, oracle):
    def expected(opened):
        return chat_ids(oracle, MESSAGES, time.time(), opened)

    parts = [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": TEXT}]}]
    assert idle_api.client.tokenize(MESSAGES) == idle_api.client.tokenize(parts) == expected(True)
    body = {"messages": MESSAGES, "add_generation_prompt": False}
    assert idle_api.http.post("/tokenize", json=body).json()["tokens"] == expected(False)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/tokenize", {"prompt": "a", "add_special_tokens": "no"}, "add_special_tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [371]}, "tokens"),
    ],
)
def test_a_bad_field_is_named(idle_api, path, body, param):
    assert refusal(idle_api.http.post(path, json=body), 400)["param"] == param


def test_check_counts_tokens_and_says_what_is_ignored(check_file, oracle):
    rows = [
        {"prompt": TEXT, "max_tokens": 5, "n": 3, "user": "u", "model": "gpt-4o"},
        {"prompt": [[5] * 100, [6] * 10], "max_tokens": 1000, "colour": "red"},
        {"messages": MESSAGES},
    ]
    report = check_file(jsonl(rows), max_model_len=200)
    chat = len(chat_ids(oracle, MESSAGES, time.time()))
    tokens = len(oracle.encode(TEXT)) + 110 + chat
    assert (report.rows, report.bad_rows, report.max_model_len) == (3, 0, 200)
    assert (report.prompt_tokens, report.mean_prompt) == (tokens, tokens / 4)
    assert (report.longest_prompt, report.max_completion_tokens) == (100, 15 + 290 + 200 - chat)
    assert (report.capped_rows, report.rows_without_max_tokens) == (1, 1)
    assert report.ignored_fields == ["colour", "user"]
    for warning, word in zip(report.warnings, ("gpt-4o", "colour", "max_tokens"), strict=True):
        assert word in warning


def test_check_counts_every_bad_row_and_lists_the_first(check_file):
    report = check_file(jsonl([{"prompt": [5] * 1024}] * 150 + [{"prompt": "fine"}]))
    assert (report.bad_rows, report.over_context, report.prompts) == (150, 150, 1)
    assert [problem.line for problem in report.problems] == list(range(1, 101))


def test_check_finds_shared_prefixes_in_any_order(check_file):
    rows = [{"prompt": [10 + row % 2] * 64 + [20 + row] * 36} for row in range(10)]
    assert check_file(jsonl(rows)).shared_prefix_share == 8 * 64 / 1000
    rows = [{"prompt": [row] + [9] * 99} for row in range(10)]
    assert check_file(jsonl(rows)).shared_prefix_share == 0


@pytest.mark.parametrize(("length", "saved"), [(1, 0), (2, 2), (20, 20), (45, 45)])
def test_check_counts_a_prefix_that_ends_inside_a_block(check_file, length, saved):
    rows = [{"prompt": [9] * length + [20 + row] * (50 - length)} for row in range(10)]
    assert check_file(jsonl(rows)).shared_prefix_share == 9 * saved / 500


def test_sharing_is_still_estimated_well_past_what_memory_holds():
    generator, shared = random.Random(0), SharedPrefixes(capacity=4096)
    for row in range(20_000):
        shared.add([row % 50] * 8 + [generator.randrange(100_000) for _ in range(5)])
    assert shared.shared_tokens() == pytest.approx((20_000 - 50) * 8, rel=0.03)


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "empty"), (b"a,b\n1,2\n", "CSV")])
def test_check_refuses_an_unusable_file(check_file, content, cause):
    with pytest.raises(UsageError, match=cause):
        check_file(content)
