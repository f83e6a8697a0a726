"""The command, installed outside the checkout. Dependencies come from the tests' own Python."""

import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from tests.cluster import completions, read_rows, texts

CHECKOUT = Path(__file__).parents[2]


def call(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def copy_source(folder):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    for package in project["tool"]["mypy"]["packages"]:
        shutil.copytree(CHECKOUT / package, folder / package)
    for path in CHECKOUT.iterdir():
        if path.is_file() and path.name != ".git":  # a worktree's points at the checkout
            shutil.copy(path, folder)
    return folder


def as_wheel(source):
    call(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    call("git", "init", "-q", cwd=source)
    call("git", "add", ".", cwd=source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    call("git", *author, "-c", "commit.gpgsign=false", "commit", "-qm", "Source", cwd=source)
    return f"git+{source.as_uri()}"


def install(folder, package=as_wheel):
    """Returns a new virtual environment that has the package."""
    source = copy_source(folder / "source")
    target = folder / "venv"
    venv.create(target, symlinks=True)
    # A folder named in a .pth file has its own .pth files skipped, and so an editable checkout.
    [packages] = target.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    command = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "-I"]
    call(target / "bin/python", "-m", "pip", *command, package(source), cwd=target)
    shutil.rmtree(source)
    return target


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.slow)])
def test_the_installed_command_runs_a_job(sandbox, tiny_model, package):
    target = install(sandbox.folder, package)
    sandbox.write_rows("in.jsonl", completions(2))
    arguments = ["in.jsonl", "-o", "out.jsonl", "--model", tiny_model, "--kv-cache-tokens", 4096]
    sandbox.run("run", *arguments, command=[target / "bin/splitbatch"])
    assert len(texts(read_rows(sandbox.folder / "out.jsonl"))) == 2
    assert list(target.glob("lib/*/site-packages/splitbatch-*.dist-info/licenses/LICENSE"))
