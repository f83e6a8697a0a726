"""What `--reproducible` cannot go with."""

from model_specs.spec import ModelSpec
from protocol.config import Config
from protocol.errors import UsageError


def not_reproducible(cause: str) -> UsageError:
    return UsageError(f"--reproducible cannot keep its promise, since {cause}")


def check_reproducible(config: Config, spec: ModelSpec) -> None:
    if config.plugin:
        raise not_reproducible("the code of a --plugin may depend on the batch")
    if config.sparse_patterns:
        raise not_reproducible("sparse prefill attends to other tokens than decode does")
    if spec.fallback:
        raise not_reproducible("the model runs on transformers' code, which depends on the batch")
    if spec.pooling:
        raise not_reproducible(
            "it covers tokens and logprobs, and this model gives vectors or scores"
        )
    if config.prefill_tp != config.decode_tp:
        raise not_reproducible(
            f"--prefill-tp is {config.prefill_tp} and --decode-tp is {config.decode_tp}, "
            "and a preempted row's tokens come back through prefill"
        )
