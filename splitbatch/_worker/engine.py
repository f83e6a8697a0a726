"""The two stages on one pool and one step loop. All of it runs on rank 0's main thread."""

from collections.abc import Callable
from typing import NamedTuple

from decode_workers.incoming import IncomingKv
from decode_workers.pacer import Pacer
from decode_workers.scheduler import DecodeScheduler
from kv_transfer.puller import Pulled
from model_runtime.cache.hybrid import HybridCacheManager
from model_runtime.cache.manager import CacheManager
from model_runtime.sampling.sampler import Sampler
from model_runtime.step.loop import StepLoop
from model_runtime.step.runner import Runner
from model_specs.sizes.step_sizes import COPIED_ROWS
from prefill_workers.held import HeldKv
from prefill_workers.images import PromptImages
from prefill_workers.scheduler import PrefillScheduler
from protocol.messages import Decode, Load, Prefill, PullFailed
from splitbatch._worker.group import Group
from tokenization.grammars import Grammars
from tokenization.sequences import Report, SequenceGroup


class Assignment(NamedTuple):
    command: Prefill | Decode
    seq_group: SequenceGroup


class Engine:
    """Every worker has both stages; its role decides which of them gets work."""

    _prefill_type = PrefillScheduler

    def __init__(
        self,
        group: Group,
        grammars: Grammars,
        report: Report,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """Another thread calls `wake` when an idle step loop may have work again."""
        runner = group.leader.runner
        assert isinstance(runner, Runner)
        self._source, self._report = group.source, report
        config = runner.config
        self.cache = cache = _cache_manager(runner)
        self.pages, self.max_len = cache.total, cache.longest(runner.spec.context)
        self._held = HeldKv(cache, group)
        self._incoming = IncomingKv(cache, group, report)
        self._decode: DecodeScheduler = DecodeScheduler(
            cache,
            self._incoming,
            Pacer(cache.total, runner.spec.sparsity),
            report,
            max_sequences=runner.sizes.max_sequences,
            evict_held=lambda: self._prefill.evict(),
            brief_steps=runner.sizes.brief,
        )
        self._prefill = self._prefill_type(
            cache,
            self._held,
            PromptImages(runner.images, runner.spec, cache, runner.sizes.prefill_chunk, wake),
            self._decode,
            report,
            chunk_size=runner.sizes.prefill_chunk,
            max_sequences=runner.sizes.max_prompts,
            ends_round=config.prefill_policy == "single-step-with-prefill",
        )
        sampler = Sampler(runner.kernels, grammars.fill, COPIED_ROWS)
        self.loop = StepLoop(runner, sampler, cache, [self._decode, self._prefill], group.announce)

    def step(self) -> bool:
        return self.loop.step()

    def forget(self, last_stale: int) -> None:
        self.cache.forget_all(last_stale)

    def add(self, assignment: Assignment) -> None:
        command, seq_group = assignment
        if isinstance(command, Prefill):
            self._prefill.add(seq_group, command.keep)
        elif seq_group.final_length > self.max_len:
            self._report(
                PullFailed(seq_group.attempt, "it was prefilled for a larger pool than this")
            )
        elif command.source != self._source:
            self._incoming.add(seq_group, command)
        elif (kv := self._held.detach(seq_group.attempt)) is not None:
            self._decode.accept(seq_group, kv)
        else:
            self._report(PullFailed(seq_group.attempt, "its KV is no longer held"))

    def pulled(self, pulled: Pulled) -> None:
        self._decode.pulled(pulled)

    def release(self, attempt: int) -> None:
        if attempt in self._held.published:
            self._held.release(attempt)

    def abort(self, is_aborted: Callable[[int], bool]) -> None:
        self._prefill.abort(is_aborted)
        self._decode.abort(is_aborted)
        for attempt in list(filter(is_aborted, self._held.published)):
            self._held.release(attempt)

    def load(self) -> Load:
        """Only reads numbers, so any thread may call it."""
        return Load(
            steps=self.loop.steps,
            busy=self.loop.busy,
            pages_in_use=self.cache.total - self.cache.free,
            prefill_window=self._prefill.window,
            decode_window=self._decode.window,
            prefill_tokens=self._prefill.computed_tokens,
            generated_tokens=self._prefill.generated_tokens + self._decode.generated_tokens,
        )


def _cache_manager(runner: Runner) -> CacheManager:
    config, pooling = runner.config, runner.spec.pooling
    # A cached token has no hidden state to pool.
    sharing = config.prefix_sharing and not (pooling and pooling.reads_every_token)
    pool = runner.pages, config.kv_block_size, runner.pagings
    if runner.state_paging:
        return HybridCacheManager(*pool, runner.state_paging, sharing)
    longest_dense = None if config.sparse_patterns is None else config.sparse_min_tokens
    return CacheManager(*pool, sharing, longest_dense)
