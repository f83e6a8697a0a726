"""`--reproducible` and `--template-date`, through the command."""

import json
import shutil
import sys

import pytest

from protocol.config import Config
from protocol.identity import group_identity, precision, resume_key
from splitbatch import LLM, SamplingParams
from tests.cluster import flags, read_rows
from tests.tiny_models import CHAT_TEMPLATE, CORPUS

ROWS = [
    {"custom_id": f"r{n}", "prompt": text, "max_tokens": 12, "logprobs": 2, "n": 1 + n % 2}
    for n, text in enumerate([*CORPUS, CORPUS[0]])
]


def choices(sandbox, rows, *options):
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *options)
    return by_id(read_rows(sandbox.folder / "out.jsonl"))


def by_id(output):
    return {row["custom_id"]: row["response"]["body"]["choices"] for row in output}


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, 3])
def test_sampled_rows_without_seeds_answer_alike_in_other_jobs(sandbox, tiny_model, tp):
    common = flags(model=tiny_model, reproducible=True, kv_cache_tokens=2048)
    expected = choices(sandbox, ROWS, *common, "--tp", tp)
    pools = flags(prefill_tp=tp, decode_tp=tp, prefill_chunk=7, max_sequences=2)
    assert (
        choices(sandbox, ROWS[1:-1] + ROWS[:1] + ROWS[-1:], *common, *pools, "--fresh") == expected
    )
    assert expected["r0"][0]["text"] != expected[ROWS[-1]["custom_id"]][0]["text"]


@pytest.mark.slow
def test_every_way_to_run_a_row_gives_one_answer(sandbox, tiny_model, tmp_path):
    settings = {"reproducible": True, "kv_cache_tokens": 2048}
    common = flags(model=tiny_model, **settings)
    # The second run reuses the pilot's answers, and the third the second's where they fit.
    pilot = choices(sandbox, ROWS, *common, "--sample", 2)
    shorter = choices(sandbox, [ROWS[1] | {"max_tokens": 3}, *ROWS[2:], ROWS[0]], *common)
    expected = choices(sandbox, ROWS, *common)
    assert pilot.items() < expected.items()
    tokens = [each["r1"][0]["logprobs"]["token_logprobs"] for each in (shorter, expected)]
    assert tokens[0] == tokens[1][:3]

    cluster = sandbox.up(*common)
    cluster.client.wait(job := cluster.client.submit(ROWS))
    assert by_id(cluster.client.results(job)) == expected
    cluster.stop()

    with LLM(tiny_model, seed=None, device="cpu", home=tmp_path / "llm", **settings) as llm:
        sampling = SamplingParams(max_tokens=12, logprobs=2)
        first, second = (llm.generate(x, sampling) for x in (CORPUS, CORPUS[::-1]))
    assert [x.outputs for x in first] == [x.outputs for x in reversed(second)]


def test_answers_of_two_tp_sizes_or_devices_never_mix():
    def identities(**settings):
        config = Config(reproducible=True, **settings)
        return precision(config), resume_key("input", "files", config)

    def group(config, hardware):
        same = {"fingerprint": "", "dtype": "", "fp8": False, "sparse": None, "block_layout": ""}
        return group_identity(config, hardware=hardware, **same)

    assert identities(tp=2) == identities(prefill_tp=2, decode_tp=2)
    assert not set(identities(tp=2)) & set(identities())
    assert group(Config(), "a") == group(Config(), "b")
    assert group(Config(reproducible=True), "a").mismatch(group(Config(reproducible=True), "b"))


@pytest.mark.slow
def test_the_date_that_a_template_prints_can_be_fixed(sandbox, tiny_model):
    model = shutil.copytree(tiny_model, sandbox.folder / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %B %Y') }}")
    rows = sandbox.write_rows("in.jsonl", [{"messages": [{"role": "user", "content": "hi"}]}])
    fixed = flags(model=model, reproducible=True, template_date="2025-03-04")
    assert sandbox.run("check", rows, "--json", *fixed).json()["first_prompt"] == "04 March 2025"

    def run(*options):
        return sandbox.run("run", rows, "-o", "out.jsonl", "--set", "max_tokens=1", *options).stderr

    assert "--template-date" not in run(*fixed)
    [job] = sandbox.run("status", "--json").json()
    [prompt] = sandbox.run("explain", job["id"], "row-1", "--json").json()["prompts"]
    assert prompt["text"] == "04 March 2025"
    assert "fix it with --template-date" in run("--model", model, "--reproducible")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_answer_changes_in_any_job_of_the_benchmark(sandbox, tiny_model):
    tokenizer = shutil.copytree(tiny_model, sandbox.folder / "tokenizer")
    settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
    settings["chat_template"] = CHAT_TEMPLATE  # where a shape's folder takes it from
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))
    lines = (json.dumps({"question": f"{n}: {CORPUS[n % len(CORPUS)]}"}) + "\n" for n in range(6))
    (sandbox.folder / "questions.jsonl").write_text("".join(lines))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}
    options = ["questions.jsonl", "--tokenizer", tokenizer, "--config", json.dumps(sizes)]
    command = sys.executable, "-m", "benchmarks.models.reproducible"
    process = sandbox.start(*options, "--", "--reproducible", command=command)
    process.popen.wait()
    assert process.wait().stdout.count(": 0 of ") == 12
