"""One rank's place in its group, and the collectives that the model needs."""

import logging
import os
import sys
import threading
from datetime import timedelta
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from protocol.config import Config, Placement
from protocol.errors import UsageError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 180.0
_REMEDY = (
    "peer access between the GPUs may be broken: try NCCL_P2P_DISABLE=1, and `splitbatch doctor`"
)


class TensorParallel:
    def __init__(self, config: Config, placement: Placement, rank: int, rendezvous: str) -> None:
        """Joins the group. `rendezvous` is an empty file that all of its ranks can open."""
        self.rank, self.size = rank, placement.tp
        self.device = torch.device(placement.devices[rank])
        cuda = self.device.type == "cuda"
        if cuda:
            _require_gpus(placement)
            torch.cuda.set_device(self.device)
        # NCCL refuses two ranks on one GPU. gloo goes through the host, which no graph can hold.
        self.capturable = cuda and len(set(placement.devices)) == self.size
        # An all-reduce orders its terms by the size of the message, which two terms cannot show.
        self._sums_by_rank = config.reproducible and self.size > 2
        if self.size > 1:
            self._join(rendezvous, max(config.startup_timeout, config.step_timeout))

    def sum(self, x: Tensor) -> Tensor:
        if self._sums_by_rank:
            return self._sum_by_rank(x)
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def _sum_by_rank(self, x: Tensor) -> Tensor:
        """Each rank adds up one part of everyone's terms, from the first rank's to the last's."""
        own = F.pad(x.flatten(), (0, -x.numel() % self.size)).view(self.size, -1)
        terms = torch.empty_like(own)
        dist.all_to_all_single(terms, own)
        dist.all_gather(list(own), reduce(torch.add, terms.float()).to(x.dtype))
        return own.flatten()[: x.numel()].view_as(x)

    def least(self, value: int) -> int:
        values = torch.tensor([value], device=self.device)
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)

    def join_columns(self, x: Tensor) -> Tensor:
        """[rows, n] from each rank, to [rows, size * n] on each."""
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim=1)

    def copy_from_leader(self, x: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(x, src=0)

    def check_collectives(self) -> None:
        """Every rank must call it. With broken peer access, NCCL hangs or gives wrong sums."""
        timer = threading.Timer(_CHECK_SECONDS, _give_up)
        timer.daemon = True
        if self.rank == 0:  # the others end with it
            timer.start()
        try:
            right = self._collectives_are_right()
        finally:
            timer.cancel()
        if not right:
            raise UsageError(f"the ranks exchange wrong values; {_REMEDY}")

    def _collectives_are_right(self) -> bool:
        def own(*shape: int) -> Tensor:
            return torch.full(shape, self.rank + 1, dtype=torch.float32, device=self.device)

        # NCCL allocates an algorithm's buffers at its first use, and picks one by size. They
        # can take over a GiB, so they must exist before the KV pool takes what is free.
        total = self.size * (self.size + 1) // 2
        right = [bool((self.sum(own(count)) == total).all()) for count in (1, 1 << 18, 1 << 24)]
        right.append(self.join_columns(own(1, 1)).tolist() == [[*range(1, self.size + 1)]])
        self.copy_from_leader(first := own(1))
        return all(right) and first.item() == 1

    def _join(self, rendezvous: str, seconds: float) -> None:
        # A group is on one host, so its sockets stay on loopback.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
        timeout = timedelta(seconds=seconds)
        store = dist.FileStore(rendezvous, -1)  # type: ignore[attr-defined]
        store.set_timeout(timeout)  # torch leaves a store that it is given at five minutes
        backend = "nccl" if self.capturable else "gloo"
        hook = sys.excepthook
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
        )
        sys.excepthook = hook  # torch's prefixes each line, which hides a crash from the launcher
        # NCCL connects only at its first collective, so the others may still be importing torch.
        store.set(f"arrived-{self.rank}", "yes")
        store.wait([f"arrived-{rank}" for rank in range(self.size)], timeout)
        if self.capturable:
            self.check_collectives()


def _give_up() -> None:
    """No exception can reach a thread that waits inside NCCL."""
    log.error("the ranks' first exchange has hung for %g s; %s", _CHECK_SECONDS, _REMEDY)
    os._exit(2)


def _require_gpus(placement: Placement) -> None:
    count = torch.cuda.device_count()
    for name in placement.devices:
        if torch.device(name).index >= count:
            raise UsageError(f"there is no {name}: the number of GPUs that torch sees is {count}")
