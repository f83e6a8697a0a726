"""From a Prefill command to a sequence group. It tokenises, so it runs off the step loop."""

from msgspec.structs import replace

from protocol.messages import Prefill
from protocol.requests import Generation
from tokenization.grammars import Grammars
from tokenization.images.spans import find_images
from tokenization.prompts import prepare
from tokenization.sequences import SequenceGroup
from tokenization.tokenizer import Tokenizer


def prepare_prefill(
    command: Prefill,
    tokenizer: Tokenizer,
    grammars: Grammars,
    vocab_size: int,
    max_len: int,
    encoded: list[int] | None = None,
) -> SequenceGroup:
    """Raises RowError for a request that cannot run."""
    request, share = command.request, 1 / len(command.choices)
    if request.sampling.share > share:  # a job that was stored without shares
        request = replace(request, sampling=replace(request.sampling, share=share))
    prompt_ids, max_tokens, _, truncated = prepare(
        tokenizer, request, vocab_size, min(max_len, command.max_len), encoded
    )
    # A smaller pool may have joined since the choice began, and lowered its `max_tokens`.
    kept = slice(max(max_tokens - 1, 0))
    resume = command.resume or Generation()
    return SequenceGroup(
        attempt=command.attempt,
        request=request,
        urgent=command.urgent,
        backlog=command.backlog,
        tokenizer=tokenizer,
        prompt_ids=prompt_ids,
        max_tokens=max_tokens,
        matcher=grammars.matcher(request, prompt_ids),
        choices={i: Generation(resume.tokens[kept], resume.scores[kept]) for i in command.choices},
        truncated=truncated,
        images=find_images(tokenizer, request.prompt, prompt_ids),
        image_files=command.images,
    )
