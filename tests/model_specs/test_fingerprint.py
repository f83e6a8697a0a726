import os
import shutil

import pytest
from msgspec.structs import replace

from model_specs.checkpoint import fingerprint as module
from model_specs.checkpoint.fingerprint import earlier_fingerprint, fingerprint
from protocol.config import Config
from tests.model_specs.test_files import MODEL, write


@pytest.fixture
def config(tmp_path):
    folder = write(tmp_path / "model", MODEL | {"model.safetensors": "w" * (9 << 20)})
    return Config(model=str(folder), home=str(tmp_path / "home"))


def change_a_byte(config, offset=5000):
    """Between the places that 0.1.0 sampled, and under the same size and modification time."""
    path = f"{config.model}/model.safetensors"
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_agrees_on_a_machine_with_no_home(config, tmp_path):
    copy = shutil.copytree(config.model, tmp_path / "copy")
    write(copy, {"README.md": "", "optimizer.pt": "", "pytorch_model.bin": "not read"})
    assert fingerprint(Config(model=str(copy), home=f"{copy}/README.md")) == fingerprint(config)


def test_any_change_shows_but_an_unchanged_file_is_read_once(config, monkeypatch):
    hashed, real = [], module._hash
    monkeypatch.setattr(module, "_hash", lambda path: hashed.append(path.name) or real(path))
    prints = [fingerprint(config)]
    monkeypatch.setattr(module, "_SETTLED_SECONDS", 0)
    assert fingerprint(config) == fingerprint(config) == prints[0]
    assert hashed.count("model.safetensors") == 2  # at first it was too new to be remembered
    for offset in (5000, (9 << 20) - 1):
        change_a_byte(config, offset)
        prints.append(fingerprint(config))
    assert len(set(prints)) == 3


def test_the_adapter_and_the_tokenizer_count(config, tmp_path):
    adapter, prints = tmp_path / "adapter", [fingerprint(config)]
    for weights in ("one", "two"):
        write(adapter, {"adapter_config.json": "{}", "adapter_model.safetensors": weights})
        prints.append(fingerprint(replace(config, adapter=str(adapter))))
    write(tmp_path / "model", {"merges.txt": "a b"})
    assert len({*prints, fingerprint(config)}) == 4
    assert earlier_fingerprint(replace(config, adapter=str(adapter))) is None


def test_the_earlier_fingerprint_stands_only_for_the_files_that_first_had_it(config, tmp_path):
    earlier = earlier_fingerprint(config)
    assert earlier and earlier_fingerprint(config) == earlier
    change_a_byte(config)
    assert earlier_fingerprint(config) is None
    assert earlier_fingerprint(replace(config, home=str(tmp_path / "another"))) == earlier
