"""Reading pages, on one GPU: python -m benchmarks.tasks.pages [-- options of up]

Qwen3.5-9B's shape with its vision tower and random weights. Each row has a JPEG of its own, an A4
page at 150 dpi, which it names by path. A job is timed from upload to download, after a small one
that loads the tower. The busy share is the mean of nvidia-smi's utilisation over that time.

python -m benchmarks.tasks.pages --shape tiny --pages 4 --output-tokens 4 -- --device cpu
"""

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.support import runs
from benchmarks.support.cluster import cluster
from benchmarks.support.shapes import QWEN3_5_9B
from tokenization.tokenizer import Tokenizer

PAGE = 1240, 1754
TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
    "deepstack_visual_indexes": [],
}
_TINY_TEXT = {
    "vocab_size": 50_000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_TINY_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
# Of the decoder and the tower. The tiny ones are for trying the benchmark out.
SHAPES = {
    "qwen3.5-9b": (QWEN3_5_9B, TOWER),
    "tiny": (QWEN3_5_9B | _TINY_TEXT, TOWER | _TINY_TOWER),
}
PROCESSOR = {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_IMAGE_TOKEN = "<|endoftext|>"  # a special token that the borrowed tokenizer has
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '[" + _IMAGE_TOKEN + "]' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
_WARM_UP_PAGES = 8


def add_tower(model: Path, tower: dict[str, Any]) -> None:
    """Makes a text model's shape that of a whole checkpoint."""
    text = json.loads((model / "config.json").read_text())
    [image_token] = Tokenizer(model).encode(_IMAGE_TOKEN, special_tokens=False)
    whole = {
        "model_type": text["model_type"].removesuffix("_text"),
        "image_token_id": image_token,
        "text_config": {key: value for key, value in text.items() if key != "architectures"},
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
    }
    (model / "config.json").write_text(json.dumps(whole))
    (model / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (model / "chat_template.jinja").write_text(_TEMPLATE)


def write_pages(folder: Path, count: int) -> list[str]:
    """Each is the same block of text under a number of its own."""
    chance, font = random.Random(0), ImageFont.load_default(20)
    words = ["".join(chance.choices("etaoinshrdlu", k=chance.randint(2, 9))) for _ in range(999)]
    text = "\n".join(" ".join(chance.choices(words, k=18)) for _ in range(62))
    blank = Image.new("RGB", PAGE, "white")
    ImageDraw.Draw(blank).multiline_text((80, 120), text, "black", font)

    def write(number: int) -> str:
        page = blank.copy()
        ImageDraw.Draw(page).text((80, 60), f"Page {number}", "black", font)
        page.save(folder / f"{number}.jpg", quality=85)
        return f"{number}.jpg"

    with ThreadPoolExecutor() as threads:
        return list(threads.map(write, range(count)))


def page_rows(names: list[str], questions: int, output_tokens: int) -> list[runs.Row]:
    def row(name: str, question: int) -> runs.Row:
        image = {"type": "image_url", "image_url": {"url": name}}
        text = {"type": "text", "text": f"{question}. Write out all of the text on this page."}
        body = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        return {"messages": [{"role": "user", "content": [image, text]}], **body}

    return [row(name, question) for question in range(questions) for name in names]


@contextmanager
def utilisation() -> Iterator[list[str]]:
    """After the block, the list has the first GPU's in percent, for each tenth of a second."""
    query = "--query-gpu=utilization.gpu --format=csv,noheader,nounits --id=0 --loop-ms=100"
    samples: list[str] = []
    with subprocess.Popen(["nvidia-smi", *query.split()], stdout=subprocess.PIPE, text=True) as smi:
        try:
            yield samples
        finally:
            smi.terminate()
            samples += smi.communicate()[0].split()


def busy_share(samples: list[str]) -> str:
    percents = np.array(samples, int)
    tenths = " ".join(f"{part.mean():.0f}" for part in np.array_split(percents, 10))
    return f"the GPU was {percents.mean():.1f}% busy; in each tenth of the job: {tenths}"


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-9b")
    parser.add_argument("--pages", type=int, default=400)
    parser.add_argument("--questions", type=int, default=1, help="rows for each page")
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("options", nargs="*", help="passed on to splitbatch up")
    arguments = parser.parse_args()
    text, tower = SHAPES[arguments.shape]
    on_cpu = runs.read_options(arguments.options).device == "cpu"
    with runs.shaped(arguments.tokenizer, text) as model:
        add_tower(model, tower)
        (folder := model.parent / "pages").mkdir()
        names = write_pages(folder, _WARM_UP_PAGES + arguments.pages)
        rows = page_rows(names[_WARM_UP_PAGES:], arguments.questions, arguments.output_tokens)
        with cluster(model, ["--media-root", str(folder), *arguments.options]) as run:
            run(page_rows(names[:_WARM_UP_PAGES], 1, 2))
            with nullcontext(list[str]()) if on_cpu else utilisation() as samples:
                outcome = run(rows)
    if outcome.report["completion_tokens"] != len(rows) * arguments.output_tokens:
        sys.exit(f"the job did not generate {arguments.output_tokens} tokens in each row")
    prompt_tokens = outcome.rows[0]["response"]["body"]["usage"]["prompt_tokens"]
    print(
        f"{arguments.pages / outcome.report['job_seconds']:.2f} pages/s at {prompt_tokens:,} "
        f"prompt tokens a row; {outcome}"
    )
    if not on_cpu:
        print(busy_share(samples))


if __name__ == "__main__":
    main()
