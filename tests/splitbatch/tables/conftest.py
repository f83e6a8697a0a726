import itertools

import pytest

from splitbatch._tables.files import File
from splitbatch._tables.input.inputs import open_input
from splitbatch._tables.options import JobOptions, Layout
from tests.jobs.samples import answer, prompt_of
from tests.splitbatch.cli import in_process


@pytest.fixture
def opened(tmp_path):
    """An input of these bytes."""
    numbers = itertools.count()

    def scratch():
        (folder := tmp_path / f"scratch{next(numbers)}").mkdir()
        return folder

    def opened(name, content, template="{{ text }}", max_bytes=1 << 30, **options):
        path = scratch() / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        layout = Layout(
            **{key: options.pop(key) for key in Layout.__struct_fields__ & options.keys()}
        )
        options = JobOptions(template=template, layout=layout, **options)
        return open_input([File(name, path)], options, max_bytes, scratch)

    return opened


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """The commands in `tmp_path`, with workers that repeat the last message or the prompt."""

    def repeat(work):
        prompt = prompt_of(work)
        text = prompt.messages[-1]["content"] if hasattr(prompt, "messages") else prompt.text
        return answer(work.row, text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(in_process, "answer_to", repeat)
    return in_process.Commands(tmp_path / "home")


@pytest.fixture
def run(commands, tiny_model):
    def run(source, out, *options, status=0):
        found, said = commands("run", source, "-o", out, "--model", tiny_model, *options)
        assert found == status, said
        return said

    return run
