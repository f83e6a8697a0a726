"""Prints a model's description, or why it cannot run, for a parent process that has no torch."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import msgspec

if __name__ == "__main__":
    folder, max_model_len = sys.argv[1:]
    with redirect_stdout(sys.stderr):  # whatever transformers prints
        from model_runtime.models.fallback.describe import describe

        found = describe(Path(folder), int(max_model_len) or None)
    sys.stdout.buffer.write(msgspec.json.encode(found))
