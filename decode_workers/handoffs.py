"""From a Decode command to a sequence group, off the step loop: it may compile a grammar."""

from protocol.messages import Decode
from tokenization.grammars import Grammars
from tokenization.images.spans import find_images
from tokenization.sequences import SequenceGroup
from tokenization.tokenizer import Tokenizer


def prepare_decode(command: Decode, tokenizer: Tokenizer, grammars: Grammars) -> SequenceGroup:
    handoff = command.handoff
    return SequenceGroup(
        attempt=command.attempt,
        request=command.request,
        urgent=command.urgent,
        backlog=command.backlog,
        tokenizer=tokenizer,
        prompt_ids=handoff.prompt_ids,
        max_tokens=handoff.max_tokens,
        matcher=grammars.matcher(command.request, handoff.prompt_ids),
        choices=handoff.choices,
        cached_tokens=handoff.cached_tokens,
        prompt_scores=handoff.prompt_scores,
        images=find_images(tokenizer, command.request.prompt, handoff.prompt_ids),
    )
