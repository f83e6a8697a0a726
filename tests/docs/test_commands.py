"""The commands in the manual work.

In the README, the tutorial and the guides, `console` and `python` blocks are run as they stand, in
order, with tiny random models in place of the named ones. `sh` blocks are for commands that need a
GPU, Slurm, Docker or the reader's own files. Those, on every page, only go through the parser.
"""

import json
import re
import shlex
import shutil
import sys
from functools import cache
from itertools import takewhile

import pytest
from typer.main import get_command

from benchmarks.support.shapes import SHAPES
from protocol.config import Config
from splitbatch._cli import app
from splitbatch._launch.settings import load_config
from tests.docs.pages import PAGES, ROOT, code_blocks, name_of, session
from tests.pooling_models import NORMALIZE, add_modules, pooling, save_encoder
from tests.tiny_models import SMOL, save_model
from tests.vision_models import save_vision_model

COMMANDS = get_command(app._app([])).commands
QUICK = ROOT / "docs/guides/choose-a-gpu.md"
RUN = [ROOT / "README.md", ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]

JOB = re.compile(r"batch_[0-9a-f]{8,}")
# The parts of the output that are the same with any weights.
STABLE = re.compile(
    r"""^(?:
        (?:error|errors|warning|ignored\ fields|model\ code|weights|context|seed|attempts):\ .*
        | \d+\ rows:\ \d+\ answered | \d+\ rows,\ of\ which.* | kept\ .* | \ +first\ .*
        | wrote\ \S+ (?:.*shards)? | estimate\ for\ all\ \d+\ rows | row-\d+: | \ +prompt:\ .*
        | \ +\d+\ x\ .* | JOB | \w+\ \(line\ .* | \w+,[\w,]+,error$ | [a-z]+$
    ) | "custom_id":.*""",
    re.MULTILINE | re.VERBOSE,
)
# Variables outlast the command, as they would in a terminal.
PRELUDE = f"""
set -a -e -o pipefail
touch variables && . ./variables && trap 'export -p > variables' EXIT
splitbatch() {{ {shlex.quote(sys.executable)} -m splitbatch "$@"; }}
docker() {{ shift; docker-compose --file {shlex.quote(str(ROOT / "compose.yaml"))} "$@"; }}
"""


def save_embedder(folder):
    add_modules(save_encoder(folder), pooling("mean"), NORMALIZE)


def save_config(folder):
    (folder / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"]))


STAND_INS = {
    SMOL: save_model,
    "HuggingFaceTB/SmolVLM-256M-Instruct": lambda folder: save_vision_model(folder, "idefics3"),
    "sentence-transformers/all-MiniLM-L6-v2": save_embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda folder: save_encoder(
        folder, "BertForSequenceClassification", num_labels=1
    ),
    "Qwen/Qwen3-30B-A3B": save_config,
}


@pytest.fixture(scope="module")
def with_stand_ins(tmp_path_factory):
    @cache
    def stand_in(name):
        STAND_INS[name](folder := tmp_path_factory.mktemp("model"))
        return str(folder)

    return lambda code: re.sub("|".join(STAND_INS), lambda name: stand_in(name[0]), code)


def status_of(shown):
    if shown.startswith("error:"):
        return 2
    return 3 if re.search(r"[1-9] failed", shown) else 0


class Reader:
    """Follows a page, in a folder that has the examples."""

    def __init__(self, sandbox):
        self.sandbox, self.job = sandbox, None
        sandbox.env["HF_HUB_OFFLINE"] = "1"  # a model without a stand-in is an error
        (sandbox.folder / "examples").symlink_to(ROOT / "examples")

    def type(self, command, shown):
        if command.startswith("splitbatch up "):
            self.sandbox.up(*shlex.split(command)[2:])
            return
        if "--launcher ray" in command:
            pytest.importorskip("ray")
        if command.startswith("docker") and not shutil.which("docker-compose"):
            pytest.skip("needs docker-compose, which `make test` installs from conda-forge")
        script = PRELUDE + JOB.sub(lambda _: self.job, command)
        done = self.sandbox.run("-c", script, command=["bash"], status=status_of(shown))
        said = done.stdout + done.stderr
        assert [part for part in STABLE.findall(shown) if part not in said] == [], said
        if started := JOB.search(said):
            self.job = started[0]

    def run_script(self, code, shown):
        said = self.sandbox.run("-c", code, command=[sys.executable]).stdout
        assert len(said.splitlines()) >= len(shown.splitlines()), said


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=() if page == QUICK else pytest.mark.slow) for page in RUN],
    ids=name_of,
)
def test_a_reader_can_follow_the_page(sandbox, with_stand_ins, page):
    reader, blocks = Reader(sandbox), code_blocks(page)
    assert {"console", "python"} & {language for language, _ in blocks}
    for index, (language, code) in enumerate(blocks):
        if language == "console":
            for command, shown in session(code):
                reader.type(with_stand_ins(command), shown)
        elif language == "python":
            reader.run_script(with_stand_ins(code), shown=blocks[index + 1][1])


def invocations(script):
    """The words after each `splitbatch`, also within $(...) and within a quoted command."""
    for line in re.sub(r"\$\w+", "0", script.replace("\\\n", " ")).splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer)
        for index, word in enumerate(words):
            if word == "splitbatch":
                yield list(takewhile(lambda word: word not in (")", "|"), words[index + 1 :]))
            elif word.startswith("splitbatch "):
                yield from invocations(word)


def test_the_parser_takes_every_command():
    blocks = [block for page in PAGES for block in code_blocks(page)]
    scripts = [code for language, code in blocks if language == "sh"]
    scripts += [each for kind, code in blocks if kind == "console" for each, _ in session(code)]
    found = [words for script in scripts for words in invocations(script)]
    assert {"merge", "worker", "run"} <= {words[0] for words in found}
    for name, *arguments in found:
        given = COMMANDS[name].make_context(name, arguments).params
        flags = {key: given[key] for key in Config.__struct_fields__ if given.get(key)}
        load_config(None, {}, flags)
