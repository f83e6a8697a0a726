"""What every rank has: a slice of the model and of the KV pool, and its end of KV transfer."""

import logging
from collections.abc import Callable

import torch

from kv_transfer.puller import KvPuller
from kv_transfer.server import KvServer
from model_runtime.cache.pool import layout_of
from model_runtime.step.encoder_runner import EncoderRunner
from model_runtime.step.pooling_runner import PoolingRunner
from model_runtime.step.runner import Runner
from model_runtime.tensor_parallel import TensorParallel
from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.load import load_spec
from model_specs.sparse_patterns import sparse_settings
from model_specs.spec import ModelSpec
from protocol.identity import group_identity
from protocol.messages import Apply
from splitbatch._worker import orders
from splitbatch._worker.cpu_threads import CpuThreads
from splitbatch._worker.plugins import Context, call_exposed, load_plugins
from splitbatch._worker.tuning import keep_few_cpu_kernels

log = logging.getLogger(__name__)


class Rank:
    def __init__(self, start: orders.Start, reply: Callable[[orders.Reply], None]) -> None:
        """`reply` reaches rank 0, from any thread."""
        config, placement, self._reply = start.config, start.placement, reply
        torch.set_grad_enabled(False)
        if config.reproducible and "cpu" in placement.devices:
            torch.set_num_threads(1)  # several would share some sums, by their number
        elif placement.threads:
            torch.set_num_threads(placement.threads)
        log.info("joining the group as rank %d of %d", start.rank, placement.tp)
        tp = TensorParallel(config, placement, start.rank, start.rendezvous)
        log.info("loading the weights of %s on %s", config.model, tp.device)
        if not (spec := load_spec(config)).generates:
            keep_few_cpu_kernels()
        self.runner = _runner_type(spec)(config, placement, tp)
        self.context = Context(placement.role, start.rank, placement.tp, config)
        load_plugins(self.runner.model, self.context)
        log.info("allocating the KV pool and preparing kernels")
        self.runner.prepare()

        pools = self.runner.pools
        self.identity = group_identity(
            config,
            fingerprint=fingerprint(config),
            dtype=str(self.runner.dtype).removeprefix("torch."),
            fp8=self.runner.spec.fp8,
            sparse=sparse_settings(config),
            block_layout=layout_of(pools),
            hardware=f"tp {tp.size} on {_kind_of(tp.device)}, under torch {torch.__version__}",
        )
        self._threads = CpuThreads() if tp.device.type == "cpu" else None
        self.address = None
        if not self.runner.spec.generates:  # so no KV leaves it, or comes to it
            return
        if placement.role in ("prefill", "flexible"):
            self._server = KvServer(config, self.identity, pools)
            self.address = self._server.address
        if placement.role != "prefill":
            self._puller = KvPuller(
                config, self.identity, pools, lambda pulls: reply(orders.PullsEnded(pulls))
            )

    def before_step(self) -> None:
        if self._threads:
            self._threads.adjust()

    def obey(self, order: orders.Order) -> None:
        match order:
            case orders.Run(batch):  # rank 0 runs it in its step loop instead, and samples
                self.before_step()
                self.runner.forward(batch)
                self.runner.feed_back(None)
            case orders.Hold(ticket, blocks):
                self._server.hold(ticket, blocks)
            case orders.Drop(ticket):
                self._server.drop(ticket)
            case orders.StartPulls(pulls):
                self._puller.start(pulls)
            case orders.CancelPull(attempt):
                self._puller.cancel(attempt)
            case Apply(call, name):
                answer = call_exposed(name, self.runner.model, self.context)
                self._reply(orders.Answered(call, answer))


def _runner_type(spec: ModelSpec) -> type[Runner | EncoderRunner]:
    if spec.encoder:
        return EncoderRunner
    return PoolingRunner if spec.pooling else Runner


def _kind_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
