"""What changes answers: who compares each setting, and the identities that follow from that.

Home folders hold these wordings and hashes, so they never change for the settings of 0.1.0. A later
setting enters an identity only when it is not at its default, which must therefore mean "as before
the setting existed". Declaring it in COMPARED_BY is all that it needs.
"""

import hashlib
from enum import Flag, auto

import msgspec

from protocol.config import Config
from protocol.messages import Identity


class Check(Flag):
    FINISHED_RUN = auto()  # with another value, a finished `run` starts over
    RUN = auto()  # with another value, `run` starts a new job and leaves the old one
    UP = auto()  # with another value, `up` fails a job that already has answers
    HANDSHAKE = auto()  # with another value, a group cannot join the cluster


NOBODY = Check(0)
EVERYONE = ~NOBODY

COMPARED_BY: dict[str, Check] = {
    # These two are compared by the model's fingerprint. `run` also compares the model's name.
    "model": EVERYONE,
    "weights": EVERYONE,
    # The fingerprint has the files that these lead to, under whichever name a machine has them.
    "revision": NOBODY,
    "adapter": NOBODY,
    "pinned": NOBODY,
    "generation_config": Check.FINISHED_RUN | Check.RUN,  # a job's rows get it at intake
    "task": EVERYONE,
    "reply_format": EVERYONE,
    "model_code": EVERYONE,
    "device": EVERYONE,  # where it decides what the dtype `auto` means
    "dtype": EVERYONE,
    "quantization": EVERYONE,
    "kv_dtype": EVERYONE,
    # Not `up`: raising it is how rows that were too long get to be retried.
    "max_model_len": Check.FINISHED_RUN | Check.RUN,
    "plugin": EVERYONE,  # by name; `run` also compares the module's source
    "sparse_patterns": EVERYONE,  # by the file's patterns; `up` only sees whether there is one
    "sparse_min_tokens": EVERYONE,  # while there are patterns
    "images": Check.FINISHED_RUN | Check.RUN,  # without it, rows with images fail
    "reproducible": EVERYONE,  # and with it the TP size, and in the handshake device and torch
    "template_date": Check.FINISHED_RUN | Check.RUN,  # a job's rows get it at intake
    "prefill": Check.FINISHED_RUN,
    "decode": Check.FINISHED_RUN,
    "prefill_tp": Check.FINISHED_RUN,
    "decode_tp": Check.FINISHED_RUN,
    "colocate": Check.FINISHED_RUN,
    "tp": Check.FINISHED_RUN,
    "kv_cache_tokens": Check.FINISHED_RUN,
    "kv_block_size": Check.FINISHED_RUN | Check.HANDSHAKE,  # blocks are copied between groups
    "prefill_chunk": Check.FINISHED_RUN,
    "max_sequences": Check.FINISHED_RUN,
    "decode_steps": Check.FINISHED_RUN,
    "prefill_policy": Check.FINISHED_RUN,
    "prefix_sharing": Check.FINISHED_RUN,
    "kv_transport": Check.FINISHED_RUN,
    "encrypt_kv": Check.FINISHED_RUN,
    "launcher": Check.FINISHED_RUN,
    "ray_address": Check.FINISHED_RUN,
    "home": NOBODY,
    "host": Check.FINISHED_RUN,
    "port": Check.FINISHED_RUN,
    "api_key": NOBODY,
    "redis_url": NOBODY,
    "coordinator_url": Check.FINISHED_RUN,
    "advertise_host": Check.FINISHED_RUN,
    # A job keeps the images that these lead to, and they are compared by their digests.
    "media_root": NOBODY,
    "media_host": NOBODY,
    "max_job_bytes": Check.FINISHED_RUN,
    "startup_timeout": Check.FINISHED_RUN,
    "heartbeat_timeout": Check.FINISHED_RUN,
    "step_timeout": Check.FINISHED_RUN,
}

# The settings of 0.1.0, in the order in which it hashed them. Nothing is ever added here.
_FIRST_SETTINGS = """
    model weights device dtype quantization kv_dtype max_model_len plugin sparse_patterns
    sparse_min_tokens prefill decode prefill_tp decode_tp colocate tp kv_cache_tokens kv_block_size
    prefill_chunk max_sequences decode_steps prefill_policy prefix_sharing kv_transport encrypt_kv
    launcher ray_address home host port api_key redis_url coordinator_url advertise_host
    max_job_bytes startup_timeout heartbeat_timeout step_timeout
""".split()  # noqa: SIM905


def precision(config: Config) -> str:
    """What `up` compares beside the fingerprint. One job's answers never mix two of these."""
    return _describe(Check.UP, config)


def resume_key(input_sha256: str, fingerprint: str, config: Config) -> str:
    """Equal for two runs only if they would write the same output.

    The caller adds the contents of the pattern and plugin files.
    """
    seen = _seen_by(Check.RUN, config)
    settings = (seen.model, _describe(Check.RUN, config), seen.max_model_len, seen.plugin)
    digest = hashlib.sha256(msgspec.json.encode([input_sha256, fingerprint, settings]))
    return digest.hexdigest()[:24]


def answer_settings(config: Config) -> str:
    """What could change a run's answers, beside its model. Empty for the defaults."""
    given, usual = (
        f"{_describe(Check.RUN, x)}, {x.max_model_len}" for x in (config, type(config)())
    )
    return "" if given == usual else given


def finished_run_key(config: Config) -> str:
    """Equal only where a finished run may be written out in place of computing it."""
    config = msgspec.structs.replace(_seen_by(Check.FINISHED_RUN, config), home="")
    first = [f"{name}={getattr(config, name)!r}" for name in _FIRST_SETTINGS]
    text = f"(Config({', '.join(first + _later_settings(config))}),)"
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def group_identity(
    config: Config,
    *,
    fingerprint: str,
    dtype: str,
    fp8: bool,
    sparse: str | None,
    block_layout: str,
    hardware: str = "",
) -> Identity:
    """What the handshake compares.

    The arguments are what the settings came to on this group's device, with this checkpoint and
    pattern file: two groups that ask in different ways for the same arithmetic may work together.
    """
    config = _seen_by(Check.HANDSHAKE, config)
    arithmetic = [dtype, "fp8" if fp8 else None, sparse, *_later_settings(config)]
    if config.reproducible:
        arithmetic.append(hardware)
    return Identity(
        model=fingerprint,
        dtype=" with ".join(filter(None, arithmetic)),
        block_layout=block_layout,
        plugins=config.plugin,
    )


def _seen_by(check: Check, config: Config) -> Config:
    """The config with its defaults in place of all that `check` does not compare."""
    settings = msgspec.structs.asdict(config)
    return type(config)(**{name: settings[name] for name in settings if check in COMPARED_BY[name]})


def _later_settings(config: Config) -> list[str]:
    """Sorted, so that the order of the config's fields is free to change."""
    defaults = type(config)()
    return [
        f"{name} {msgspec.json.encode(value, order='sorted').decode()}"
        for name, value in sorted(msgspec.structs.asdict(config).items())
        if name not in _FIRST_SETTINGS and value != getattr(defaults, name)
    ]


def _describe(check: Check, config: Config) -> str:
    given, config = config, _seen_by(check, config)
    dtype = "float32" if (config.dtype, config.device) == ("auto", "cpu") else config.dtype
    parts = [f"plugin {plugin}" for plugin in config.plugin]
    if config.sparse_patterns:
        parts.append(f"sparse prefill past {config.sparse_min_tokens} tokens")
    parts += _later_settings(config)
    if config.reproducible:
        parts.append(f"tp {max(given.tp, given.prefill_tp, given.decode_tp)}")
    parts += [f"dtype {dtype}", f"quantization {config.quantization or 'off'}"]
    return f"{', '.join(parts)} and kv_dtype {config.kv_dtype}"
