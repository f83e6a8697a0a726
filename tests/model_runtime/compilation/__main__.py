"""Compiles one list of `variants`, and prints a line of JSON for each kernel or failure."""

import json
import sys
import traceback

from tests.model_runtime.compilation.compiler import Compiler

compiler = Compiler()

from tests.model_runtime.compilation import variants  # noqa: E402

for to_binary, gpus, call in getattr(variants, sys.argv[1]):
    for gpu in gpus:
        name = f"{call.func.__name__}{call.args}{call.keywords or ''}"
        about = {"gpu": gpu, "call": name, "binary": to_binary}
        compiler.gpu, compiler.to_binary, compiler.launches = gpu, to_binary, []
        try:
            call()
        except Exception:
            print(json.dumps(about | {"error": traceback.format_exc(limit=-3)}))
        for launch in compiler.launches:
            print(json.dumps(about | launch))
