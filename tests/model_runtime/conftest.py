from unittest.mock import patch

import numpy as np
import pytest
import torch


@pytest.fixture
def quick_interpreter(monkeypatch):
    """Triton's interpreter patches `tl` again at each call of a device function, which is a third
    of its time. The patches last until the launch ends, so once for each module does the same."""
    from triton.runtime import interpreter

    launch, patch_lang = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def quick_launch(*args, **options):
        scopes = {}

        def once(function):
            if function.__module__ not in scopes:
                scopes[function.__module__] = patch_lang(function)
            return scopes[function.__module__]

        with patch.object(interpreter, "_patch_lang", once):
            return launch(*args, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", quick_launch)


@pytest.fixture
def tensor_cores(request, monkeypatch):
    """The interpreter multiplies as they do: 16 terms at a time, however a tile is shaped."""
    if torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile kernels")
    request.getfixturevalue("quick_interpreter")
    from triton.runtime import interpreter

    def values(x):
        if x.dtype.is_fp8():  # which it keeps as bytes
            return torch.tensor(x.data).view(torch.float8_e4m3fn).double().numpy()
        return x.data.astype(float)

    def dot(_, a, b, total, *options):
        left, right, sums = values(a), values(b), total.data
        for part in (slice(k, k + 16) for k in range(0, len(right), 16)):
            sums = (sums + left[:, part] @ right[part]).astype(np.float32)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture(params=["interpreted", pytest.param("bf16", marks=pytest.mark.gpu)])
def make(request):
    from tests.model_runtime.operands import Maker

    if request.param == "bf16":
        return Maker("cuda", torch.bfloat16, 1e-2)
    if torch.cuda.is_available():
        pytest.skip("one process cannot both interpret and compile kernels")
    request.getfixturevalue("quick_interpreter")
    return Maker("cpu", torch.float32, 1e-5)
