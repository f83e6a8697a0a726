"""The command that finds patterns for sparse prefill."""

from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._cli.options import configured
from splitbatch._cli.output import Output
from splitbatch._cli.terminal import say


@configured(
    "model", "revision", "adapter", "weights", "device", "tp", "max_model_len", "prefill_chunk"
)
def sparse_search(
    config: Config,
    text: Annotated[
        Path, typer.Option(metavar="FILE", help="UTF-8 text, like the prompts and as long.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATTERNS", help="For --sparse-patterns.")
    ],
    budget: Annotated[
        float,
        typer.Option(metavar="SHARE", help="The most of causal attention to compute, in all."),
    ] = 0.3,
) -> None:
    """Find, for each head, the sparse pattern that keeps the most attention on a text.

    \b
    splitbatch sparse-search --model M --text book.txt -o patterns.json --budget 0.2
    """
    from model_specs.sparse_patterns import encode_patterns
    from protocol.host import count_cores
    from splitbatch._launch.devices import find_devices
    from splitbatch._launch.placement import deal
    from splitbatch._launch.preflight import check_model, fetch_weights

    if not 0 < budget <= 1:
        raise UsageError(f"--budget must be above 0 and at most 1, not {budget:g}")
    target = Output(output)
    target.refuse_to_replace(str(text), "the text")
    (placement,) = deal([("prefill", config.tp)], find_devices(config), count_cores())
    check_model(config, [placement])
    ids = _read_ids(config, text)
    fetch_weights(config)

    from splitbatch._worker.search import search

    found = search(config, placement, ids, budget, say)
    with target.open() as file:
        file.write(encode_patterns(found.layers))
    heads = [pattern for layer in found.layers for pattern in layer]
    kinds = Counter(pattern.kind for pattern in heads)
    say(
        f"heads: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}",
        f"on {len(ids):,} tokens they keep {fmean(pattern.score for pattern in heads):.1%} of the "
        f"attention mass and compute {found.share:.1%} of causal attention",
    )
    if len(ids) <= config.sparse_min_tokens:
        say(f"prompts of that length need a --sparse-min-tokens under {len(ids)}")


def _read_ids(config: Config, path: Path) -> list[int]:
    from model_specs.checkpoint.files import find_model
    from model_specs.load import load_spec
    from tokenization.tokenizer import Tokenizer

    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: {error}") from error
    if not text.strip():
        raise UsageError(f"{path} has no text")
    ids, context = (
        Tokenizer(find_model(config)).encode(text),
        load_spec(config, sparse_search=True).context,
    )
    if len(ids) > context:
        say(
            f"using the first {context:,} of the text's {len(ids):,} tokens: the context ends there"
        )
    return ids[:context]
