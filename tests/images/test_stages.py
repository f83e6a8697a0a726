"""Images through real engines, against transformers."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from model_specs.vision.memory import ImageBudget
from protocol import messages as m
from protocol.errors import Failure
from tests.stages.rig import Rig, random_ids, request
from tests.vision_models import (
    FILES,
    VISION_FAMILIES,
    image_logprob_error,
    image_request,
    picture,
    save_vision_model,
)

WIDE, TALL, OTHER_WIDE = picture(90, 41), picture(30, 58), picture(90, 41, seed=1)
LONG = "the river runs through the valley and the town stands on its northern bank. " * 3


def families(*quick):
    return [pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in VISION_FAMILIES]


def rig_for(model, mode="colocated", **settings):
    rig = Rig(model, mode, **{"kv_cache_tokens": 4096, "kv_block_size": 16} | settings)
    rig.files = FILES
    return rig


def worst_error(rig, model, family, requests, n=1):
    results = zip(requests, rig.run(requests, n), strict=True)
    return max(
        image_logprob_error(model, family, each, choice)
        for each, choices in results
        if getattr(each.prompt, "images", None)
        for choice in choices
    )


def encoded(rig):
    return rig.prefill.runner.images.encoder.encoded_images


def failure_of(rig, each):
    rig.submit(0, each)
    reports = []
    while not reports:
        reports = rig.prefill.step()
    [failed] = reports
    assert isinstance(failed, m.Failed)
    del rig.tasks[failed.attempt]
    return failed.failure


@pytest.mark.parametrize("family", families("idefics3", "qwen3_vl", "qwen3_5", "gemma4"))
def test_logprobs_match_transformers_through_separate_pools(vision_model, family):
    """The chunks are shorter than an image, and rows of text share their steps."""
    model = vision_model(family)
    rig = rig_for(model, "split", prefill_chunk=29)
    requests = [
        image_request("look at ", WIDE, " and at ", TALL, " and say"),
        request(random_ids(20)),
        image_request("look at ", OTHER_WIDE, " and at ", TALL, " and say"),
    ]
    assert worst_error(rig, model, family, requests) < 1e-4
    assert encoded(rig) == 3
    assert isinstance(rig.decode.runner.images, Failure)  # so it has no tower


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
@pytest.mark.parametrize("policy", ["let-prefill-wait", "single-step-with-prefill"])
def test_rounds_and_several_choices_keep_their_positions(vision_model, family, policy):
    model = vision_model(family)
    rig = rig_for(model, decode_steps=4, prefill_policy=policy, prefill_chunk=100)
    requests = [
        image_request(WIDE, LONG, max_tokens=20),
        request(random_ids(20), max_tokens=30),
        image_request(TALL, WIDE, max_tokens=9),
    ]
    assert worst_error(rig, model, family, requests) < 1e-4
    assert worst_error(rig, model, family, requests, n=3) < 1e-4


@pytest.mark.parametrize("family", families("qwen3_5"))
def test_questions_about_one_page_share_it_and_other_pages_do_not(vision_model, family):
    model = vision_model(family)
    rig = rig_for(model, "split")
    questions = ["who", "say why", "and then"]
    requests = [image_request(page, x) for page in (WIDE, OTHER_WIDE) for x in questions]
    assert worst_error(rig, model, family, requests) < 1e-4
    assert encoded(rig) == 2
    groups = [rig.choices[number, 0].seq_group for number in range(6)]
    start, end = groups[0].images.spans[0].start, groups[0].images.spans[-1].end
    assert [group.cached_tokens >= end for group in groups] == [False, True, True] * 2
    assert groups[3].cached_tokens <= start


def test_an_image_after_different_questions_is_encoded_once(vision_model):
    rig = rig_for(model := vision_model("qwen3_vl"), prefill_chunk=40)
    requests = [image_request(question, WIDE) for question in ("who", "why not", "and then")]
    assert worst_error(rig, model, "qwen3_vl", requests) < 1e-4
    assert encoded(rig) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mode"), [("qwen3_vl", "split"), ("qwen3_5", "colocated"), ("gemma3", "split")]
)
def test_preempted_rows_resume_with_their_images(vision_model, family, mode):
    model = vision_model(family)
    rig = rig_for(model, mode, kv_cache_tokens=256, prefill_chunk=50)
    for node in rig.nodes:  # as when earlier rows have ended early
        node.engine._decode._lengths.remaining = lambda *_: 1
    requests = [image_request(picture(60, 40 + n), "say", max_tokens=150) for n in range(5)]
    assert worst_error(rig, model, family, requests) < 1e-4
    assert rig.counts["Preempted"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_no_chunk_or_match_ends_inside_an_image_that_attends_both_ways(vision_model, family):
    """Other rows push parts of the page out of the cache."""
    model = vision_model(family)
    rig = rig_for(model, kv_cache_tokens=320, prefill_chunk=23)
    scheduler, edges = rig.prefill.engine._prefill, []
    schedule = scheduler._schedule

    def watched(step, prompt, size):
        if images := prompt.seq_group.images:
            edges.extend(map(images.around, (prompt.scheduled, prompt.scheduled + size)))
        return schedule(step, prompt, size)

    scheduler._schedule = watched
    for length in range(20, 300, 40):
        requests = [image_request(WIDE, str(length)), request(random_ids(length))]
        assert worst_error(rig, model, family, requests) < 1e-4
    assert edges and not any(edges)


def test_an_image_that_cannot_fit_beside_a_window_fails_its_row(vision_model):
    rig = rig_for(vision_model("gemma4"), kv_cache_tokens=96)
    assert "raise --kv-cache-tokens" in failure_of(rig, image_request(WIDE)).message


def test_an_image_that_is_past_the_memory_for_images_fails_its_row(vision_model):
    rig = rig_for(vision_model("qwen3_vl"))
    rig.prefill.runner.images.budget = ImageBudget(0, most_tokens=54)
    assert "55 tokens, but this GPU" in failure_of(rig, image_request(WIDE)).message
    assert rig.run([image_request(TALL)])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_towers_run_in_bfloat16(vision_model, family):
    rig = rig_for(model := vision_model(family), dtype="bfloat16")
    assert worst_error(rig, model, family, [image_request(WIDE, "say", TALL)]) < 0.5


def test_a_broken_image_fails_only_its_own_row(vision_model):
    rig = rig_for(model := vision_model("idefics3"))
    failure = failure_of(rig, image_request(picture(90, 41, seed=2)[:200]))
    assert (failure.code, "is damaged" in failure.message) == ("invalid_image", True)
    assert worst_error(rig, model, "idefics3", [image_request(WIDE)]) < 1e-4


def test_an_aborted_row_lets_go_of_its_images(vision_model):
    rig = rig_for(vision_model("idefics3"), prefill_chunk=8)
    attempts = [rig.submit(n, image_request(picture(50, 50, n))) for n in range(3)]
    rig.step_until(lambda: rig.prefill.blocks_in_use)
    for attempt in attempts:
        rig.abort(attempt)
    images = rig.prefill.engine._prefill._images
    rig.step_until(lambda: not images._by_digest)
    assert not images.prompts and not rig.prefill.blocks_in_use


def test_without_a_tower_rows_of_text_go_on(vision_model, tmp_path):
    rig = rig_for(model := vision_model("idefics3"), images=False)
    assert "--no-images" in failure_of(rig, image_request(WIDE)).message
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["vision_config"]["num_hidden_layers"] = 2
    (tmp_path / "config.json").write_text(json.dumps(settings))
    rig = rig_for(tmp_path)
    assert "lack vision_model.encoder.layers.1" in failure_of(rig, image_request(WIDE)).message
    assert len(rig.run([request(random_ids(20))])[0][0].tokens) == 12


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_an_adapter_is_merged_into_the_tower_too(vision_model, tmp_path, family):
    import peft

    base = vision_model(family)
    lora = peft.LoraConfig(
        target_modules=["q_proj", "qkv"],
        alpha_pattern={r"model\.vis\w+\.[\w.]+\.0\.\w+\.(q_proj|qkv)": 40},
        init_lora_weights=False,
    )
    tuned = peft.get_peft_model(
        transformers.AutoModelForImageTextToText.from_pretrained(base), lora
    )
    tuned.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(base, tmp_path / "merged")
    tuned.merge_and_unload().save_pretrained(merged)
    rig, requests = rig_for(base, adapter=str(tmp_path / "adapter")), [image_request(WIDE, "say")]
    assert worst_error(rig, merged, family, requests) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_checkpoint_may_have_the_names_that_transformers_has_in_memory(tmp_path, family):
    model = save_vision_model(tmp_path, family, save_original_format=False)
    assert worst_error(rig_for(model), model, family, [image_request(WIDE, "say")]) < 1e-4


@pytest.mark.slow
def test_qwen3_vls_experts_may_be_transposed_as_they_are_published(vision_model, tmp_path):
    shutil.copytree(model := vision_model("qwen3_vl_moe"), tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    turned = {name: x.mT.contiguous() for name, x in tensors.items() if ".experts." in name}
    safetensors.torch.save_file(tensors | turned, tmp_path / "model.safetensors")
    assert turned
    assert worst_error(rig_for(tmp_path), model, "qwen3_vl_moe", [image_request(WIDE)]) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [(x, "float32", 1e-2) for x in VISION_FAMILIES]
    + [(x, "bfloat16", 0.5) for x, own in VISION_FAMILIES.items() if "num_experts" not in own.text],
)
def test_logprobs_match_transformers_on_a_gpu(vision_model, family, dtype, tolerance):
    """With Triton's kernels, and with shifted positions in graphs and in rounds.

    In 16 bits a token may go to another expert, which moves a tiny model's logprobs by up to 2.
    """
    model = vision_model(family)
    settings = {"dtype": dtype, "decode_steps": 4, "prefill_chunk": 128, "max_sequences": 16}
    rig = rig_for(model, device="cuda:0", **settings)
    requests = [
        image_request("look at ", WIDE, " and at ", TALL, " and say", max_tokens=12),
        request(random_ids(20)),
        image_request("look at ", WIDE, LONG),
    ]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert worst_error(rig, model, family, requests) < tolerance


@pytest.mark.parametrize("family", families())
def test_under_reproducible_no_bit_depends_on_the_other_images(vision_model, family):
    model = vision_model(family)
    requests = [image_request("look at ", WIDE, " and ", TALL), image_request(OTHER_WIDE, "who")]
    together = rig_for(model, reproducible=True).run(requests)
    rig = rig_for(model, "split", reproducible=True, prefill_chunk=29)
    assert [rig.run([each])[0] for each in requests[::-1]] == together[::-1]
