"""Under `reproducible`, a row's tokens and logprobs are the same to the bit in any job."""

import random

import pytest
import torch

from model_runtime.kernels import REFERENCE
from model_runtime.step import kernel_choice
from protocol.errors import UsageError
from tests import oracle
from tests.matrix import matrix
from tests.stages.rig import Rig, random_ids, request
from tests.tiny_models import FAMILIES, save_model

FP8 = {"quantization": "fp8", "kv_dtype": "fp8"}
FORMATS = {"plain": {}, "bf16": {"dtype": "bfloat16"}, "fp8": FP8}


def requests(scale=1):
    """Greedy and sampled. The last five share a prefix, which ends inside a block."""
    prefix = random_ids(37 * scale)
    prompts = [random_ids(n * scale) for n in (1, 5, 50)]
    prompts += [prefix + random_ids(n * scale) for n in (1, 2, 3, 9, 14)]
    return [
        request(ids, max_tokens=10 * scale, logprobs=n % 4, temperature=n % 2, top_p=0.9, seed=n)
        for n, ids in enumerate(prompts)
    ]


def run(rig, rows):
    return [generation for (generation,) in rig.run(rows)]


def other_jobs(model, rows, expected, **settings):
    """Each gives its name and the rows' generations."""
    rig = Rig(model, "split", prefill_chunk=23, max_sequences=3, kv_block_size=16, **settings)
    order = random.Random(0).sample(range(len(rows)), len(rows))
    shuffled = dict(zip(order, run(rig, [rows[n] for n in order]), strict=True))
    yield "shuffled, split and in small steps", [shuffled[n] for n in range(len(rows))]

    rig = Rig(model, prefix_sharing=False, decode_steps=4, kv_block_size=64, **settings)
    yield "unshared, in rounds", run(rig, rows)
    yield "alone", [run(rig, [row])[0] for row in rows[:2]] + expected[2:]

    rig.choices.clear()
    for number, (row, whole) in enumerate(zip(rows, expected, strict=True)):
        cut = number + 1
        rig.submit(number, row, resume=type(whole)(whole.tokens[:cut], whole.scores[:cut]))
    rig.step_until(lambda: not rig.tasks)
    yield "resumed", [rig.choices[n, 0].generation for n in range(len(rows))]


@matrix(
    ("llama", "plain"),
    ("gpt_oss", "fp8"),
    family=FAMILIES,
    number_format=FORMATS,
)
def test_no_bit_depends_on_the_job(tmp_path, family, number_format):
    model, rows = save_model(tmp_path, **FAMILIES[family]), requests()
    settings = FORMATS[number_format] | {"reproducible": True}
    expected = run(Rig(model, **settings), rows)
    for name, found in other_jobs(model, rows, expected, **settings):
        assert found == expected, name
    if number_format == "plain":
        for row, generation in zip(rows, expected, strict=True):
            assert max(oracle.logprob_errors(model, row.prompt.ids, generation)) < 1e-4


def test_without_the_flag_the_same_jobs_differ(tiny_model):
    model, rows = tiny_model, requests()
    expected = run(Rig(model), rows)
    assert any(found != expected for _, found in other_jobs(model, rows, expected))


@pytest.mark.parametrize("kernel", ["linear", "decode_attention"])
def test_a_group_refuses_to_start_if_a_kernel_depends_on_its_step(tiny_model, monkeypatch, kernel):
    def spoilt(kernels):
        return fixed(kernels)._replace(**{kernel: usual[kernel]})

    def by_tokens(x, weight, bias=None):
        return torch.nn.functional.linear(x, weight, bias) * (1 + 1e-7 * len(x))

    fixed = kernel_choice.in_fixed_order
    usual = {"linear": by_tokens, "decode_attention": REFERENCE.decode_attention}
    monkeypatch.setattr(kernel_choice, "in_fixed_order", spoilt)
    with pytest.raises(UsageError, match=r"--reproducible cannot .* other logits in a step of 1 "):
        Rig(tiny_model, reproducible=True)
