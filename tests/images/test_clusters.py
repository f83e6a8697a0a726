"""Images through whole clusters of real processes."""

import io
import signal

import openai
import PIL.Image
import psutil
import pytest
import torch
import transformers
from PIL import ImageDraw, ImageFont

from protocol.requests import Generation, Score
from splitbatch import LLM, SamplingParams
from tests.cluster import flags, read_rows
from tests.vision_models import (
    CLOSE,
    IMAGE,
    OPEN,
    SMOL_VLM,
    data_url,
    image_logprob_error,
    image_request,
    image_row,
    picture,
)

pytestmark = pytest.mark.slow

WIDE, TALL = picture(90, 41), picture(30, 58)
NO_IMAGE_TOKENS = dict.fromkeys(range(360, 371), -100)
SAMPLED = {"temperature": 1, "max_tokens": 8, "ignore_eos": True, "logit_bias": NO_IMAGE_TOKENS}


def error_of(model, family, parts, body):
    [choice] = body["choices"]
    scores = [Score(each["logprob"], []) for each in choice["logprobs"]["content"]]
    generation = Generation(choice["token_ids"], scores)
    return image_logprob_error(model, family, image_request(*parts), generation)


def sign(text, size):
    image = PIL.Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((20, 20), text, "black", ImageFont.load_default(64))
    return image


@pytest.mark.weights
def test_smolvlm_gives_transformers_greedy_text_through_separate_pools(sandbox, root):
    """A strip is five tiles, where a page would be thirteen, and as many times slower."""
    image = sign("Gate 47 closes at nine", (900, 110))
    image.save(root / "sign.png")
    asked = ["What does it say?", "Which gate?"]
    rows = [image_row(["sign.png"], text, max_tokens=12) for text in asked]
    options = flags(model=SMOL_VLM, prefill=1, decode=1, media_root=root, kv_cache_tokens=2048)
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *options)
    ours = [row["response"]["body"] for row in read_rows(sandbox.folder / "out.jsonl")]

    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, backend="pil")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": asked[0]}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:]
    assert ours[0]["usage"]["prompt_tokens"] == length
    expected = processor.decode(answer, skip_special_tokens=True)
    assert ours[0]["choices"][0]["message"]["content"] == expected
    assert "47" in ours[0]["choices"][0]["message"]["content"]
    assert max(body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in ours) > 5 * 64


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp"),
    [("qwen3_vl", 2, 1), ("qwen3_5", 1, 2), ("gemma3", 2, 1), ("gemma4", 2, 1), ("idefics3", 3, 2)],
)
def test_logprobs_match_transformers_with_unequal_tp(
    sandbox, vision_model, family, prefill_tp, decode_tp
):
    model, asked = vision_model(family), [("look at ", WIDE, " and ", TALL, " say"), (TALL, "say")]
    rows = [image_row(*parts, logprobs=True, return_token_ids=True, **SAMPLED) for parts in asked]
    pools = flags(prefill=1, decode=1, prefill_tp=prefill_tp, decode_tp=decode_tp)
    options = flags(model=model, prefill_chunk=48, kv_cache_tokens=2048, decode_steps=3)
    sandbox.run("run", sandbox.write_rows("in.jsonl", rows), "-o", "out.jsonl", *pools, *options)
    for parts, row in zip(asked, read_rows(sandbox.folder / "out.jsonl"), strict=True):
        assert error_of(model, family, parts, row["response"]["body"]) < 1e-4


def test_the_routes_take_images_and_rows_outlive_their_workers(sandbox, vision_model, server):
    model, server.files["tall"] = vision_model("qwen3_vl"), TALL
    options = flags(model=model, prefill=1, decode=1, media_host=server.host, kv_cache_tokens=1024)
    cluster = sandbox.up(*options)
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.key, max_retries=0) as client:
        row = image_row(WIDE, "say", max_tokens=8)
        chat = client.chat.completions.create(model="m", **row)
        content = [{"type": "input_image", "image_url": data_url(WIDE)}]
        message = {"role": "user", "content": [*content, {"type": "input_text", "text": "say"}]}
        response = client.responses.create(
            model="m", input=[message], temperature=0, max_output_tokens=16
        )
        assert response.usage.input_tokens == chat.usage.prompt_tokens > 55
        assert response.output_text[:3] == chat.choices[0].message.content[:3]
        counted = client.post(f"{cluster.url}/tokenize", body=row, cast_to=object)
        assert counted["count"] == chat.usage.prompt_tokens
        for broken in (WIDE[:200], ["a.png"]):
            with pytest.raises(openai.BadRequestError, match=r"is damaged|no --media-root"):
                client.chat.completions.create(model="m", **image_row(broken))

    asked = [(picture(40, 40, n % 5), str(n)) for n in range(24)]
    fields = SAMPLED | {"logprobs": True, "return_token_ids": True, "max_tokens": 30}
    rows = [image_row([f"{server.url}/tall"], *parts, **fields) for parts in asked]
    job = cluster.client.submit(rows)
    cluster.wait_for_rows(job)
    for worker in cluster.ready_workers().values():
        psutil.Process(worker["pids"][0]).send_signal(signal.SIGKILL)
    assert cluster.client.status(job)["request_counts"]["completed"] < len(rows)
    cluster.client.wait(job)
    for parts, row in zip(asked, cluster.client.results(job), strict=True):
        assert error_of(model, "qwen3_vl", (TALL, *parts), row["response"]["body"]) < 1e-4
    assert server.hits == {"/tall": 1}


def test_llm_takes_images_in_chats_prompts_and_tables(vision_model, root, tmp_path):
    model, image = vision_model("qwen3_vl"), PIL.Image.open(io.BytesIO(WIDE))
    (root / "wide.png").write_bytes(WIDE)
    params = SamplingParams(**SAMPLED | {"temperature": 0}, logprobs=0)
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "say"}]
    chats = [image_row(each, "say")["messages"] for each in (WIDE, ["wide.png"], ["absent"])]
    settings = {"device": "cpu", "kv_cache_tokens": 2048, "home": tmp_path / "home"}
    with LLM(model, allowed_local_media_path=root, **settings) as llm:
        with pytest.warns(UserWarning, match="image_unavailable"):
            *outputs, failed = llm.chat([[{"role": "user", "content": parts}], *chats], params)
        assert outputs[0].prompt.count(OPEN + IMAGE + CLOSE) == 1 and "No such file" in failed.error
        prompt = {"prompt": outputs[0].prompt, "multi_modal_data": {"image": image}}
        outputs += llm.generate(prompt, params)
        tables = [[{"page": x}] for x in (image, WIDE, "wide.png", {"bytes": WIDE, "path": None})]
        mapped = [llm.map(x, "say", image_column="page", sampling_params=params) for x in tables]
    first = outputs[0].outputs[0]
    scores = [Score(x[t].logprob, []) for t, x in zip(first.token_ids, first.logprobs, strict=True)]
    generation = Generation(first.token_ids, scores)
    assert image_logprob_error(model, "qwen3_vl", image_request(WIDE, "say"), generation) < 1e-4
    assert {each.outputs[0].text for each in outputs} == {first.text}
    assert {row["answer"] for [row] in mapped} == {first.text}
