"""Checks some answers of a benchmark's own jobs against transformers with the same weights."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.support.peer import Peer, Sample
from benchmarks.support.runs import Outcome, Row, read_options
from jobs.store.output.rows import spell_token
from model_specs.load import load_spec
from protocol.config import Config
from protocol.requests import Chat
from tokenization.tokenizer import Tokenizer

_TOKENS, _CHOICES = 256, 2  # of each job, at least
_MOST_ERROR = 1.5  # times that of transformers in the same precision
WRONG = "the answers are too far from those of transformers in float32"


class AnswerCheck:
    def __init__(self, model: Path, options: Sequence[str] = ()) -> None:
        """`options` are those that the jobs pass to `splitbatch run`."""
        given = read_options(options)
        self.spec = load_spec(Config(model=str(model), quantization=given.quantization))
        device = "cuda" if given.device != "cpu" and torch.cuda.is_available() else "cpu"
        self.peer, self._tokenizer = Peer(model, self.spec, device), Tokenizer(model)
        every_id = range(self.spec.vocab_size)
        self._ids = {spell_token(self._tokenizer.token_bytes(i)): i for i in every_id}
        self._jobs: list[tuple[str, list[Sample]]] = []  # names may repeat

    def mark(self, rows: list[Row]) -> None:
        """Makes the first rows draw almost uniformly, with logprobs. Greedy draws would be the
        tokens that our own rounding raised the most, and so count against us and not the peer."""
        count = _choices(rows)
        if rows[0].get("n", 1) > count:  # logprobs for so many choices would slow the job
            rows.insert(0, rows[0] | {"n": count})
        for row in rows[: -(-count // rows[0].get("n", 1))]:
            row |= {"logprobs": True if "messages" in row else 0, "temperature": 100}

    def keep(self, name: str, rows: list[Row], outcome: Outcome) -> None:
        """Takes the answers to the marked rows."""
        answered = [
            (row, choice["logprobs"])
            for row, answer in zip(rows, outcome.rows, strict=True)
            if "logprobs" in row
            for choice in answer["response"]["body"]["choices"]
        ]
        self._jobs.append((name, [self._sample(*each) for each in answered[: _choices(rows)]]))

    def passes(self) -> bool:
        """Prints the errors. It loads transformers' model, so it comes after the last job."""
        jobs = [samples for _, samples in self._jobs]
        errors = self.peer.errors(jobs)
        gc.collect()
        torch.cuda.empty_cache()  # for the next job's workers
        kind = "with FP8 operands" if self.spec.fp8 else "in bf16"
        for (name, _), (ours, theirs) in zip(self._jobs, errors, strict=True):
            print(f"{name}: mean logprob error {ours:.4f}; transformers {kind} {theirs:.4f}")
        return all(ours < _MOST_ERROR * theirs for ours, theirs in errors)

    def _sample(self, row: Row, logprobs: Row) -> Sample:
        if "messages" in row:
            prompt = self._tokenizer.encode_prompt(Chat(row["messages"]), 0)
            tokens = [spell_token(bytes(entry["bytes"])) for entry in logprobs["content"]]
            values = [entry["logprob"] for entry in logprobs["content"]]
        else:
            prompt, tokens, values = row["prompt"], logprobs["tokens"], logprobs["token_logprobs"]
        return Sample(prompt, [self._ids[token] for token in tokens], values)


def _choices(rows: list[Row]) -> int:
    return max(_CHOICES, -(-_TOKENS // int(rows[0]["max_tokens"])))
