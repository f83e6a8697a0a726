"""From a row with images to its tokens."""

import json
import random
import shutil

import msgspec
import PIL.Image
import pytest

from jobs.input.reader import RawRow
from jobs.validation.check import check
from jobs.validation.rows import RowParser
from model_specs.vision import VISIONS
from protocol.config import Config
from protocol.errors import RowError
from protocol.requests import Chat, Image
from tests.jobs.samples import jsonl
from tests.vision_models import (
    CLOSE,
    IMAGE,
    OPEN,
    VISION_FAMILIES,
    image_processor,
    image_request,
    image_row,
    picture,
    process,
    their_expansion,
)
from tokenization.prompts import prepare
from tokenization.tokenizer import Tokenizer

WIDE, TALL = picture(90, 41), picture(30, 58)


def sources_of(body):
    sources = []
    parser = RowParser("", 0, 0, read_image=lambda x: sources.append(x) or Image(b"", 1, 1))
    return parser.parse(1, RawRow(1, body)).failure or sources


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "a", "detail": "high"}},
        {"type": "image_url", "image_url": "a"},
        {"image_url": "a"},
        {"type": "input_image", "image_url": "a"},
        {"type": "image", "image": "a"},
        {"type": "image", "path": "a"},
        {"type": "image", "source": {"type": "url", "url": "a"}},
    ],
)
def test_each_clients_spelling_is_read(part):
    assert sources_of({"messages": [{"role": "user", "content": [part, "say"]}]}) == ["a"]


def test_other_routes_take_images_too():
    message = {"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}
    assert sources_of({"url": "/v1/responses", "body": {"input": [message]}}) == ["a"]
    assert sources_of({"prompt": IMAGE, "multi_modal_data": {"image": ["a", "b"]}}) == ["a", "b"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (image_row(*[["a"]] * 501), "limit of 500"),
        (image_row(["a"], continue_final_message=True), "cannot continue"),
        (image_row("say", multi_modal_data={"image": "a"}), "not supported on this route"),
        ({"prompt": "say", "multi_modal_data": {"video": "a"}}, "'video' is not supported"),
        ({"prompt": [1], "multi_modal_data": {"image": "a"}}, "needs one text"),
    ],
)
def test_what_cannot_be_done_is_refused(body, cause):
    assert cause in sources_of(body).message.replace("on this route is not supported", cause)


def test_a_row_of_text_takes_no_images_from_an_earlier_one_with_its_settings():
    parser = RowParser("", 0, 0)
    parser.parse(1, RawRow(1, image_row(["a"])))
    plain = {"messages": [{"role": "user", "content": "say"}], "temperature": 0}
    assert not parser.parse(2, RawRow(2, plain)).payload.requests[0].prompt.images


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 75}}),
        ("smolvlm", {"do_resize": False}),
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen3_vl", {}),
        ("qwen3_vl", {"min_pixels": 900, "max_pixels": 20_000}),
        ("gemma4", {}),
    ],
)
def test_any_size_gets_the_text_that_transformers_gives_it(family, changes, count):
    own, chance = VISION_FAMILIES[family], random.Random(0)
    source = own.whole | {"model_type": family, "text_config": {}}
    vision = msgspec.convert(source | {"processor": own.settings | changes}, VISIONS[family])
    processor = image_processor(family, own.settings | changes)
    sizes = [(1, 1), (3, 3), (16, 16), (150, 1), (3, 140), (33, 32), (32, 33)]
    sizes += [(chance.randint(1, 190), chance.randint(1, 190)) for _ in range(count)]
    for size in sizes:
        processed = process(family, processor, [PIL.Image.new("RGB", size)])
        ours = vision.text(Image(b"", *size), {360: IMAGE, 361: OPEN, 362: CLOSE}.get)
        assert ours == their_expansion(family, processor, processed, 0), size


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ((WIDE, f"what is {IMAGE}"), "2 time.*the text itself holds that token"),
        ((picture(603, 3),), "603 x 3 pixels, but one side may be at most 200 times"),
    ],
)
def test_a_prompt_that_the_model_cannot_take_fails_with_the_cause(vision_model, parts, cause):
    with pytest.raises(RowError, match=cause):
        prepare(Tokenizer(vision_model("qwen3_vl")), image_request(*parts), 371, 1024)


def test_truncation_cuts_text_and_keeps_images(vision_model):
    tokenizer = Tokenizer(vision_model("qwen3_vl"))
    whole = prepare(tokenizer, image_request("a", WIDE, "say " * 99, TALL), 371, 1024).prompt_ids
    request = image_request("a", WIDE, "say " * 99, TALL, truncate_prompt_tokens=120)
    cut = prepare(tokenizer, request, 371, 1024)
    assert cut.truncated and 110 < len(cut.prompt_ids) <= 120
    assert cut.prompt_ids.count(360) == whole.count(360) > 0
    with pytest.raises(RowError, match="with any images"):
        prepare(tokenizer, image_request(WIDE, "say", truncate_prompt_tokens=20), 371, 1024)


def test_a_template_that_takes_only_parts_gets_text_as_a_part(vision_model, tmp_path):
    shutil.copytree(vision_model("idefics3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for part in m.content %}{% if part.type == 'image' %}<image>"
        "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )
    assert Tokenizer(tmp_path).render(Chat([{"role": "user", "content": "say"}]), 0) == "say"


def test_check_counts_images_tokens_and_finds_broken_ones(vision_model, tiny_model, tmp_path):
    rows = [image_row(WIDE, "who"), image_row(WIDE, "say"), image_row(TALL, TALL)]
    rows += [image_row(WIDE[:200]), image_row(["a.png"])]
    (path := tmp_path / "rows").write_bytes(jsonl(rows))
    report = check(Config(model=str(model := vision_model("qwen3_vl"))), path)
    assert report.errors == {"invalid_image": 1, "image_not_allowed": 1}
    assert (report.images, report.image_tokens) == (4, 2 * 5 * 11 + 2 * 7 * 4)
    shared = report.shared_prefix_share * report.prompt_tokens
    assert 55 < shared < 55 + 16  # one image, and the opening of two messages
    assert report.first_prompt.count(IMAGE) == 1
    assert "takes only text" in check(Config(model=str(tiny_model)), path).problems[0].message
    assert "--no-images" in check(Config(model=str(model), images=False), path).problems[0].message


def test_the_processors_settings_are_read_from_either_file(vision_model, tmp_path):
    shutil.copytree(model := vision_model("qwen3_vl"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(RowError, match="has no preprocessor_config"):
        _ = Tokenizer(tmp_path).vision
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert Tokenizer(tmp_path).vision == Tokenizer(model).vision


def test_images_take_the_processors_template_where_the_tokenizer_has_another(
    vision_model, tmp_path
):
    """Idefics3's tokenizer still has Llama's."""
    shutil.copytree(model := vision_model("idefics3"), tmp_path, dirs_exist_ok=True)
    template, settings = tmp_path / "chat_template.jinja", tmp_path / "tokenizer_config.json"
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"chat_template": template.read_text()})
    )
    template.unlink()
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": "text"}))
    chat = image_request(WIDE, "say").prompt
    assert Tokenizer(tmp_path).render(chat, 0) == Tokenizer(model).render(chat, 0)
    assert Tokenizer(tmp_path).render(image_request("say").prompt, 0) == "text"
