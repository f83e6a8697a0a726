"""Reading pages, on one GPU: python -m benchmarks.tasks.pages [-- options of up]

Qwen3.5-9B's shape with its vision tower and random weights. Each row has a JPEG of its own, an A4
page at 150 dpi, which it names by path. A job is timed from upload to download, after a small one
that loads the tower. The busy share is the mean of nvidia-smi's utilisation over that time.
"""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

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
def busy_share() -> Iterator[Callable[[], float]]:
    """Of the time inside the block, in which a kernel ran on the first GPU. Ask after the block."""
    query = "--query-gpu=utilization.gpu --format=csv,noheader,nounits --id=0 --loop-ms=100"
    with subprocess.Popen(["nvidia-smi", *query.split()], stdout=subprocess.PIPE) as sampler:
        try:
            yield lambda: mean(map(int, samples)) / 100
        finally:
            sampler.terminate()
            samples = sampler.communicate()[0].split()


def main() -> None:
    parser = runs.parser(__doc__)
    parser.add_argument("--pages", type=int, default=400)
    parser.add_argument("--questions", type=int, default=1, help="rows for each page")
    parser.add_argument("--output-tokens", type=int, default=256)
    parser.add_argument("options", nargs="*", help="passed on to splitbatch up")
    arguments = parser.parse_args()
    with runs.shaped(arguments.tokenizer, QWEN3_5_9B) as model:
        add_tower(model, TOWER)
        (folder := model.parent / "pages").mkdir()
        names = write_pages(folder, _WARM_UP_PAGES + arguments.pages)
        rows = page_rows(names[_WARM_UP_PAGES:], arguments.questions, arguments.output_tokens)
        with cluster(model, ["--media-root", str(folder), *arguments.options]) as run:
            run(page_rows(names[:_WARM_UP_PAGES], 1, 2))
            with busy_share() as share:
                outcome = run(rows)
    if outcome.report["completion_tokens"] != len(rows) * arguments.output_tokens:
        sys.exit(f"the job did not generate {arguments.output_tokens} tokens in each row")
    prompt_tokens = outcome.rows[0]["response"]["body"]["usage"]["prompt_tokens"]
    print(
        f"{arguments.pages / outcome.report['job_seconds']:.2f} pages/s at {prompt_tokens:,} "
        f"prompt tokens a row, with the GPU {share():.1%} busy; {outcome}"
    )


if __name__ == "__main__":
    main()
