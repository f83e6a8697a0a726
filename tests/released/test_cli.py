"""The released commands, flags, keys and variables. More may come, but none may go or change."""

import json
import re
from typing import NamedTuple

import pytest


class Setting(NamedTuple):
    sample: object  # a value that it takes
    default: str | None = None  # as the help gives it; None for unset or off
    choices: str = ""


SETTINGS = {
    "model": Setting("org/name"),
    "weights": Setting("random", "checkpoint", "checkpoint|random"),
    "device": Setting("cpu", "auto", "auto|cpu|cuda"),
    "dtype": Setting("float16", "auto", "auto|float32|float16|bfloat16"),
    "quantization": Setting("fp8", None, "fp8"),
    "kv_dtype": Setting("fp8", "auto", "auto|fp8"),
    "max_model_len": Setting(2),
    "plugin": Setting(["one:load", "package.two:load"]),
    "sparse_patterns": Setting("patterns.json"),
    "sparse_min_tokens": Setting(0, "32768"),
    "prefill": Setting(1),
    "decode": Setting(1),
    "prefill_tp": Setting(3, "1"),
    "decode_tp": Setting(3, "1"),
    "colocate": Setting(True),
    "tp": Setting(3, "1"),
    "kv_cache_tokens": Setting(1),
    "kv_block_size": Setting(16, "32", "16|32|64"),
    "prefill_chunk": Setting(1),
    "max_sequences": Setting(1),
    "decode_steps": Setting(64, "1"),
    "prefill_policy": Setting(
        "let-prefill-wait", "single-step-with-prefill", "let-prefill-wait|single-step-with-prefill"
    ),
    "prefix_sharing": Setting(False, "on"),
    "kv_transport": Setting("zmq", "auto", "auto|zmq|cuda-ipc|nixl"),
    "encrypt_kv": Setting(True),
    "launcher": Setting("ray", "local", "local|ray"),
    "ray_address": Setting("auto"),
    "home": Setting("home", "~/.splitbatch"),
    "host": Setting("localhost", "127.0.0.1"),
    "port": Setting(0, "8000"),
    "api_key": Setting("key"),
    "redis_url": Setting("unix://redis.sock"),
    "coordinator_url": Setting("ipc://coordinator.sock"),
    "advertise_host": Setting("localhost"),
    "max_job_bytes": Setting(1, str(64 << 30)),
    "startup_timeout": Setting(0.5, "1800"),
    "heartbeat_timeout": Setting(0.5, "10"),
    "step_timeout": Setting(0.5, "300"),
}

# Each command's arguments, its own flags ("=" if one takes a value) and the settings that it takes.
COMMANDS = {
    "run": (
        "[INPUT]",
        "-i= --input-file= -o= --output= --output-file= --report= --fresh",
        SETTINGS,
    ),
    "up": ("", "", SETTINGS),
    "submit": ("INPUT", "--wait", ["home"]),
    "status": ("[JOB]", "--json --watch", ["home"]),
    "results": ("JOB", "-o= --output=", ["home"]),
    "cancel": ("JOB", "", ["home"]),
    "retry": ("JOB", "--wait", ["home"]),
    "delete": ("JOB", "", ["home"]),
    "workers": ("", "--json", ["home"]),
    "check": (
        "INPUT",
        "--json",
        ["model", "max_model_len", "kv_cache_tokens", "kv_block_size", "max_job_bytes", "home"],
    ),
    "explain": ("JOB CUSTOM_ID", "--json", ["home"]),
    "apply": ("NAME", "--pool=", ["home"]),
    "sparse-search": (
        "",
        "--text= -o= --output= --budget=",
        ["model", "weights", "device", "tp", "max_model_len", "prefill_chunk"],
    ),
    "api": ("", "", SETTINGS),
    "coordinator": ("", "", SETTINGS),
    "worker": ("", "--role= --group= --devices= --memory-share= --threads=", SETTINGS),
}

# What the help must also say of a command's own flags: choices, variables and defaults.
DETAILS = {
    "results": {"--output": ["default: -]"]},
    "apply": {"--pool": ["prefill", "decode"]},
    "sparse-search": {"--budget": ["default: 0.3]"]},
    "worker": {
        "--role": ["prefill", "decode", "both", "flexible", "SPLITBATCH_ROLE", "default: both]"],
        "--group": ["SPLITBATCH_GROUP"],
        "--devices": ["SPLITBATCH_DEVICES"],
        "--memory-share": ["SPLITBATCH_MEMORY_SHARE"],
        "--threads": ["SPLITBATCH_THREADS"],
    },
}


class Option(NamedTuple):
    value: str  # its placeholder or choices; empty for a switch
    text: str


def parse_options(help_text):
    options = {}
    entries = re.sub(r"\n\S.*:\n", "\n", help_text.partition("\nOptions:")[2])  # without titles
    for entry in re.split(r"\n  (?=-)", entries)[1:]:
        flags, value = re.match(r"((?:-[\w-]+(?:, | / )?)+)(?: (\S+))?", entry).groups("")
        for flag in re.split(", | / ", flags):
            options[flag] = Option(value, " ".join(entry.split()))
    return options


def flag_of(name):
    return "--" + name.replace("_", "-")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_its_arguments_flags_and_defaults(sandbox, command):
    arguments, own_flags, settings = COMMANDS[command]
    help_text = sandbox.run(command, "--help").stdout
    options = parse_options(help_text)

    usage = re.sub("[{}]", "", help_text.partition("\n")[0]).partition("[OPTIONS]")[2].split()
    count = len(arguments.split())
    pairs = zip(usage[:count], arguments.split(), strict=True)
    assert all(now in (then, f"[{then}]") for now, then in pairs)  # it may have become optional
    assert all(added.startswith("[") for added in usage[count:])
    required = {flag for flag, option in options.items() if "required]" in option.text}
    assert required <= ({"--text", "-o", "--output"} if command == "sparse-search" else set())

    for flag in [*own_flags.split(), "--config=", "-h"]:
        assert bool(options[flag.rstrip("=")].value) == flag.endswith("="), flag
    details = {"--config": ["SPLITBATCH_CONFIG"]} | DETAILS.get(command, {})
    for flag, phrases in details.items():
        assert [phrase for phrase in phrases if phrase not in options[flag].text] == []

    for name in settings:
        setting, option = SETTINGS[name], options[flag_of(name)]
        if isinstance(setting.sample, bool):
            assert not option.value and options[flag_of(f"no_{name}")] == option
        else:
            assert option.value, name
        if setting.choices:
            assert set(setting.choices.split("|")) <= set(option.value.split("|")), name
        default = re.search(r"Default: (.*)\.$", option.text)
        assert (default and default[1].replace("- ", "-")) == setting.default, name


def test_the_version_is_printed(sandbox):
    assert re.fullmatch(r"splitbatch \d+\.\d+\S*\n", sandbox.run("--version").stdout)


def test_every_setting_is_a_key_of_the_config_file(sandbox):
    keys = "".join(f"{name} = {json.dumps(each.sample)}\n" for name, each in SETTINGS.items())
    file = sandbox.folder / "settings.toml"
    file.write_text(keys)
    assert sandbox.run("status", "--json", "--config", file).json() == []

    file.write_text(keys + "unheard_of = 1\n")
    refused = sandbox.run("status", env={"SPLITBATCH_CONFIG": file}, status=2)
    assert "unheard_of" in refused.stderr


def test_every_setting_is_a_variable(sandbox):
    env = {"SPLITBATCH_UNHEARD_OF": 1}
    for name, (sample, *_) in SETTINGS.items():
        env[f"SPLITBATCH_{name.upper()}"] = ",".join(sample) if isinstance(sample, list) else sample
    status = sandbox.run("status", "--json", env=env)
    assert re.findall(r"SPLITBATCH_\w+", status.stderr) == ["SPLITBATCH_UNHEARD_OF"]


def test_variables_name_a_cluster_and_its_key(sandbox, cluster):
    env = {"SPLITBATCH_URL": cluster.url, "SPLITBATCH_API_KEY": cluster.key}
    workers = sandbox.run("workers", "--json", env=env).json()
    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
