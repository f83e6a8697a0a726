"""Compiles one list of `variants` for one GPU, and prints JSON for each kernel or failure."""

import json
import sys
import traceback

from tests.model_runtime.compilation.compiler import Compiler

compiler = Compiler()

from tests.model_runtime.compilation import variants  # noqa: E402

compiler.gpu = int(sys.argv[2])
for to_binary, gpus, call in getattr(variants, sys.argv[1]):
    if compiler.gpu in gpus:
        about = {
            "call": f"{call.func.__name__}{call.args}{call.keywords or ''}",
            "binary": to_binary,
        }
        compiler.to_binary, compiler.launches = to_binary, []
        try:
            call()
        except Exception:
            print(json.dumps(about | {"error": traceback.format_exc(limit=-3)}))
        for launch in compiler.launches:
            print(json.dumps(about | launch))
