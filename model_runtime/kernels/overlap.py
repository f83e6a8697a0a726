"""Runs a kernel that waits for memory beside one that waits for arithmetic.

Two streams alone do not: a GPU starts a second kernel only when the first has no program left to
start. So the first gets few programs, which take their work from a counter until none is left.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


def overlap(
    launch: Callable[[int, Tensor], None],
    density: int,
    meanwhile: Callable[[], None],
    device: torch.device,
) -> None:
    """`launch` takes a number of programs and their counter. `density` of them on a multiprocessor
    leave half of it free. What they use must outlive this call, which joins the streams."""
    counter = torch.zeros(1, dtype=torch.int32, device=device)
    main, (side, multiprocessors) = torch.cuda.current_stream(device), _side(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            launch(density * multiprocessors, counter)
        meanwhile()
        launch(density * multiprocessors, counter)  # for the half that is free again
    finally:
        main.wait_stream(side)


@cache
def _side(device: torch.device) -> tuple[torch.cuda.Stream, int]:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return torch.cuda.Stream(device), multiprocessors
