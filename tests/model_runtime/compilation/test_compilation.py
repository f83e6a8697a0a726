"""Every Triton kernel compiles for each GPU on which it is chosen, and fits in its memory."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.model_runtime.compilation import gpus

pytest.importorskip("triton")
pytestmark = pytest.mark.timeout(900)
SLOW = [pytest.mark.slow, pytest.mark.timeout(3600)]
ROOT = Path(__file__).parents[3]


def compile_variants(name, cache):
    """In a process of its own, as this one may have Triton's interpreter on."""
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", __package__, name]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | settings, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"gpu"')]


@pytest.fixture(scope="module")
def tightest(tmp_path_factory):
    return compile_variants("TIGHTEST", tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return compile_variants("OTHERS", tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module")
def fixed_order(tmp_path_factory):
    return compile_variants("FIXED_ORDER", tmp_path_factory.mktemp("triton"))


@pytest.fixture(scope="module")
def launched_kernels():
    """The Triton functions in our packages that are given a grid, or that no other one calls."""
    functions, called, given_a_grid = set(), set(), set()
    packages = [init.parent for init in ROOT.glob("*/__init__.py") if init.parent.name != "tests"]
    for path in (path for package in packages for path in package.rglob("*.py")):
        if "triton" not in (source := path.read_text()):
            continue
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.FunctionDef() if any("jit" in ast.unparse(d) for d in node.decorator_list):
                    functions.add((module, node.name))
                    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
                    called |= {ast.unparse(call.func) for call in calls}
                case ast.Call(func=ast.Subscript(value=ast.Name(id=name))):
                    given_a_grid.add(name)
    return {f"{module}.{name}" for module, name in functions if name not in called - given_a_grid}


@pytest.mark.parametrize("gpu", gpus.EVERY)
@pytest.mark.parametrize(
    "variants", ["tightest", *(pytest.param(x, marks=SLOW) for x in ("others", "fixed_order"))]
)
def test_kernels_compile_and_fit(request, variants, gpu):
    results = [each for each in request.getfixturevalue(variants) if each["gpu"] == gpu]
    assert results
    errors = [f"{each['call']}: {each['error']}" for each in results if "error" in each]
    assert not errors, "\n".join(errors)
    assert [each for each in results if each["shared"] > gpus.SHARED_MEMORY[gpu]] == []
    assert [each for each in results if each["columns"] > gpus.TENSOR_MEMORY_COLUMNS] == []


@pytest.mark.parametrize("gpu", gpus.EVERY)
def test_every_kernel_is_compiled_for_each_gpu_that_would_run_it(tightest, launched_kernels, gpu):
    chosen = {kernel for kernel in launched_kernels if gpu in gpus.ONLY_ON.get(kernel, gpus.EVERY)}
    binaries = [each for each in tightest if each["gpu"] == gpu and each["binary"]]
    assert {each["kernel"] for each in binaries if "kernel" in each} == chosen


@pytest.mark.slow
def test_in_fixed_order_a_tensor_core_takes_the_same_terms_in_every_kernel(fixed_order):
    attention = [each for each in fixed_order if ".attention." in each["kernel"]]
    assert {width for each in attention for width in each["widths"]} == {"2"}
    fp8 = [
        x for x in fixed_order if "fp8_products" in x["call"] and x["kernel"].endswith("product")
    ]
    assert len(fp8) > 10 and all(each["wgmma"] for each in fp8)
