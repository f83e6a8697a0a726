"""Small random models that take images, and what transformers says of their prompts."""

import base64
import copy
import io
import json
from functools import cache
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import PIL.Image
import torch
import transformers

from protocol.requests import Chat, Request, Sampling
from tests.tiny_models import FAMILIES, FULL, SIZES, SLIDING, randomise, save_tokenizer
from tokenization.images.files import describe

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

IMAGE, OPEN, CLOSE, FENCE = "<image>", "<open>", "<close>", "<fake_token_around_image>"
SPECIAL = [IMAGE, OPEN, CLOSE, FENCE, "<global-img>"]  # they get the ids from 360 on
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 4,
}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}


def _qwen(name, text, section, deepstack=()):
    """Its RoPE turns fast, so that a wrong position shows in every wave."""
    rope = text.get("rope_parameters", {"rope_type": "default"}) | {"rope_theta": 20.0}
    return SimpleNamespace(
        name=name,
        text=text | {"rope_parameters": rope | {"mrope_section": section}},
        whole={
            "image_token_id": 360,
            "vision_start_token_id": 361,
            "vision_end_token_id": 362,
            "vision_config": {
                "depth": 2,
                "hidden_size": 32,
                "intermediate_size": 40,
                "num_heads": 2,
                "patch_size": 4,
                "out_hidden_size": 64,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": list(deepstack),
            },
        },
        processor=("qwen2_vl", "Qwen2VL"),
        settings=COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
        placeholder=OPEN + IMAGE + CLOSE,
    )


def _idefics(name):
    return SimpleNamespace(
        name=name,
        text={"model_type": "llama"},
        whole={
            "image_token_id": 360,
            "pad_token_id": 0,
            "vision_config": SIGLIP | {"image_size": 16},
        },
        processor=(name.lower(), name),
        settings={"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        placeholder=IMAGE,
    )


def _gemma4(text, **tower):
    own = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160}
    return SimpleNamespace(
        name="Gemma4",
        text=text | {"pad_token_id": 5},
        whole={
            "image_token_id": 360,
            "boi_token_id": 361,
            "eoi_token_id": 362,
            "vision_config": SIGLIP | own | {"pooling_kernel_size": 2} | tower,
        },
        processor=("gemma4", "Gemma4"),
        settings={"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        placeholder=IMAGE,
    )


VISION_FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "qwen3_vl": _qwen("Qwen3VL", {"num_hidden_layers": 3}, [4, 2, 2], deepstack=[0, 1]),
    "qwen3_vl_moe": _qwen("Qwen3VLMoe", FAMILIES["qwen3_moe"], [2, 3, 3], deepstack=[1]),
    "qwen3_5": _qwen("Qwen3_5", FAMILIES["qwen3_5"], [3, 3, 2]),
    "qwen3_5_moe": _qwen("Qwen3_5Moe", FAMILIES["qwen3_5_moe"], [3, 3, 2]),
    "gemma3": SimpleNamespace(
        name="Gemma3",
        text=FAMILIES["gemma3"],
        whole={
            "image_token_index": 360,
            "boi_token_index": 361,
            "eoi_token_index": 362,
            "mm_tokens_per_image": 36,  # more than the window
            "vision_config": SIGLIP | {"image_size": 48, "vision_use_head": False},
        },
        processor=("gemma3", "Gemma3"),
        settings=COLOURS | {"size": {"height": 48, "width": 48}},
        placeholder=OPEN,
    ),
    "gemma4": _gemma4(
        FAMILIES["gemma4"]
        | {"use_bidirectional_attention": "vision", "layer_types": [SLIDING, FULL, SLIDING, FULL]},
        standardize=True,
    ),
    "gemma4 small": _gemma4(FAMILIES["gemma4 small"], use_clipped_linears=True),
}


def image_processor(family, settings=None):
    module, prefix = VISION_FAMILIES[family].processor
    module = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
    settings = VISION_FAMILIES[family].settings if settings is None else settings
    return getattr(module, f"{prefix}ImageProcessorPil")(**copy.deepcopy(settings))


def save_vision_model(folder, family, **saving):
    own = copy.deepcopy(VISION_FAMILIES[family])
    text = {key: value for key, value in (SIZES | own.text).items() if key != "family"}
    config = getattr(transformers, f"{own.name}Config")(text_config=text, **own.whole)
    model = getattr(transformers, f"{own.name}ForConditionalGeneration")(config)
    randomise(model, gemma4=own.name == "Gemma4")
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.copy_(torch.rand_like(buffer).add(1) * (-1 if name.endswith("_min") else 1))
    model.save_pretrained(folder, **saving)
    save_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", own.placeholder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(own.settings))
    return folder


def picture(width, height, seed=0, format="PNG"):
    """The file of an image of coloured patches."""
    patches = np.random.default_rng([width, height, seed]).integers(256, size=(5, 5, 3))
    image = PIL.Image.fromarray(patches.astype(np.uint8)).resize((width, height))
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_row(*parts, **fields):
    """A greedy chat of one message. A part is text, a file's bytes, or [source]."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {
            "type": "image_url",
            "image_url": {"url": part[0] if isinstance(part, list) else data_url(part)},
        }
        for part in parts
    ]
    return {"messages": [{"role": "user", "content": content}], "temperature": 0} | fields


FILES = {}  # of all the images in requests, by digest


def image_request(*parts, **settings):
    """The same as a worker gets it."""
    content, images = [], []
    for part in parts:
        content.append(
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
        )
        if isinstance(part, bytes):
            images.append(describe(part, "it"))
            FILES[images[-1].digest] = part
    defaults = {"max_tokens": 6, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    # An image token that is drawn would make transformers look for another image.
    defaults["logit_bias"] = dict.fromkeys(range(360, 371), -100.0)
    chat = Chat([{"role": "user", "content": content}], images=tuple(images))
    return Request(chat, Sampling(**defaults | settings))


def their_expansion(family, processor, processed, number):
    """What transformers' processor puts in place of an image's placeholder.

    The class cannot be built without torchvision, which its video processor needs.
    """
    name = VISION_FAMILIES[family].name
    module, name = ("qwen3_vl", "Qwen3VL") if name.startswith("Qwen") else (name.lower(), name)
    module = import_module(f"transformers.models.{module}.processing_{module}")
    attributes = SimpleNamespace(
        image_processor=processor,
        image_token=IMAGE,
        boi_token=OPEN,
        eoi_token=CLOSE,
        full_image_sequence=f"\n\n{OPEN}{IMAGE * 36}{CLOSE}\n\n",
        fake_image_token=FENCE,
        global_image_tag="<global-img>",
        global_image_token="<global-img>",
        image_seq_len=4,
    )
    return getattr(module, f"{name}Processor").replace_image_token(attributes, processed, number)


def process(family, processor, images):
    if family in ("idefics3", "smolvlm"):
        return processor([images], return_row_col_info=True, return_tensors="pt")
    return processor(images, return_tensors="pt")


@cache
def _reference(model):
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return loaded.eval(), transformers.PreTrainedTokenizerFast.from_pretrained(model)


@torch.no_grad()
def image_logprob_error(model, family, request, generation):
    """The furthest that a generated token's logprob is from transformers'."""
    (reference, tokenizer), processor = _reference(model), image_processor(family)
    files = [FILES[image.digest] for image in request.prompt.images]
    images = [PIL.Image.open(io.BytesIO(file)) for file in files]
    inputs = process(family, processor, images) if images else {}
    text = tokenizer.apply_chat_template(
        request.prompt.messages, tokenize=False, add_generation_prompt=True
    )
    text, *rest = text.split(OPEN if family == "gemma3" else IMAGE)
    for number, after in enumerate(rest):
        text += their_expansion(family, processor, inputs, number) + after
    prompt = tokenizer.encode(text)
    ids = torch.tensor([prompt + generation.tokens])
    inputs = {name: x for name, x in inputs.items() if name.startswith(("pixel_", "image_"))}
    if family not in ("idefics3", "smolvlm"):
        kinds = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[kinds] = (ids == 360).long()
    expected = reference(input_ids=ids, **inputs).logits[0, len(prompt) - 1 :].log_softmax(-1)
    pairs = enumerate(zip(generation.tokens, generation.scores, strict=True))
    return max(abs(score.logprob - float(expected[i, token])) for i, (token, score) in pairs)
