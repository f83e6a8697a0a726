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


def side_by_side(
    small: Callable[[], Tensor], large: Callable[[], Tensor], device: torch.device
) -> tuple[Tensor, Tensor]:
    """In a graph, the small kernels fill the gaps between the large ones. Outside one, joining the
    streams would cost the host more than that gains. What both read must outlive this call."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return small(), large()
    main, side = torch.cuda.current_stream(device), _side(device)[0]
    side.wait_stream(main)
    with torch.cuda.stream(side):
        first = small()
    second = large()
    main.wait_stream(side)
    return first, second


@cache
def _side(device: torch.device) -> tuple[torch.cuda.Stream, int]:
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
    return torch.cuda.Stream(device), multiprocessors
