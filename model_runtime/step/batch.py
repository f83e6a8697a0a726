"""One step's work, as integers. Rank 0 builds it, and every rank runs it."""

import msgspec


class Scoring(msgspec.Struct, array_like=True):
    """Asks for the logprobs of `targets`, the tokens that follow those from `first_token` on."""

    first_token: int
    targets: list[int]
    alternatives: int


class Segment(msgspec.Struct, array_like=True):
    """Part of a chunk, which the recurrent layers take from one state to another."""

    wave: int  # later than that of any segment of the step which writes its source
    first_token: int  # counted from the first chunk's first token
    size: int
    source: bytes  # a slot for each layer, as int32; empty at the start of a sequence
    target: bytes


class ImageRun(msgspec.Struct, array_like=True):
    """Neighbouring tokens of a chunk that belong to one image."""

    first_token: int
    size: int


class Batch(msgspec.Struct, array_like=True):
    """Sequences that decode one token come first, and then the prefill chunks."""

    # A negative token, -1 - i, stands for what sequence i drew in the step before: it is still on
    # the device.
    tokens: list[int] = []
    # For each sequence: its length with this step's tokens, and its block ids as int32, as many
    # for each group of layers. Those behind a window are not to be read. Its slots follow, one for
    # each recurrent layer.
    lengths: list[int] = []
    tables: list[bytes] = []
    chunk_sizes: list[int] = []
    # KV to copy from slot to slot in each layer, after this step's is written and before any is
    # read. No source is also a target.
    copies: dict[int, dict[int, int]] = {}  # group of layers: {target: source}
    scorings: list[Scoring] = []
    # Instead of all the rest: the step before once more, with each sequence a token further.
    advance: bool = False
    sparse_chunks: list[int] = []  # the numbers of the chunks that take sparse attention
    # With recurrent layers: all the chunks' tokens, and the state to copy ahead of the step.
    segments: list[Segment] = []
    slot_copies: dict[int, int] = {}  # target: source
    image_runs: list[ImageRun] = []
    # With M-RoPE, an image takes fewer positions than tokens. So a sequence may have a shift, by
    # its number, from its tokens' places to their positions. A chunk with image tokens has instead,
    # by its first token, the three positions of each of its tokens: [3, size] in int32.
    shifts: dict[int, int] = {}
    mrope_chunks: dict[int, bytes] = {}
    second_texts: list[int] = []  # for a cross-encoder: where in each chunk the document begins

    @property
    def decodes(self) -> int:
        return len(self.lengths) - len(self.chunk_sizes)
