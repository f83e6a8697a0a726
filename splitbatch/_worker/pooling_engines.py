"""The engines of models that embed or score. They run on rank 0's main thread, as `Engine` does."""

from collections.abc import Callable

from msgspec.structs import replace

from model_runtime.step.encoder_runner import EncoderRunner
from prefill_workers.encoder_loop import EncoderLoop
from prefill_workers.pooled import PooledStep, PooledTask
from prefill_workers.pooling_scheduler import PoolingScheduler
from protocol.messages import Event, Load
from splitbatch._worker.engine import Engine
from splitbatch._worker.group import Group
from tokenization.grammars import Grammars
from tokenization.sequences import ChoiceState

PooledReport = Callable[[Event | ChoiceState | PooledStep], None]


class PoolingEngine(Engine):
    """A decoder's. A reranker that is a language model may generate as well."""

    _prefill_type = PoolingScheduler
    _prefill: PoolingScheduler

    def __init__(
        self,
        group: Group,
        grammars: Grammars,
        report: PooledReport,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(group, grammars, report, wake)
        self._prefill.report_pooled = report
        self._tokenizer = group.leader.context.tokenizer
        self._generates = group.leader.runner.spec.generates

    def add_pooled(self, tasks: list[PooledTask]) -> None:
        self._prefill.add_pooled(tasks, self._tokenizer)

    def load(self) -> Load:
        load = super().load()
        return load if self._generates else _never_full(load)


class EncoderEngine:
    pages = 0

    def __init__(self, group: Group, report: PooledReport) -> None:
        runner = group.leader.runner
        assert isinstance(runner, EncoderRunner)
        self.max_len = runner.spec.context
        self._loop = loop = EncoderLoop(runner, group.announce, report)
        self.step, self.add_pooled, self.abort = loop.step, loop.add, loop.abort

    def forget(self, last_stale: int) -> None:
        """It has no prefix cache."""

    def load(self) -> Load:
        """Only reads numbers, so any thread may call it."""
        loop = self._loop
        return _never_full(
            Load(
                steps=loop.steps,
                busy=loop.busy,
                prefill_window=loop.window,
                prefill_tokens=loop.computed_tokens,
            )
        )


def _never_full(load: Load) -> Load:
    """The coordinator holds prompts back from a group that has little room to decode them."""
    return replace(load, decode_window=load.prefill_window)
