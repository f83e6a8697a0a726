"""Where each tensor lies in a safetensors file."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from model_specs.checkpoint.files import refuse_lfs_pointer
from protocol.errors import UsageError

_Natural = Annotated[int, Meta(ge=0)]
_LARGEST_HEADER = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    path: Path
    dtype: str  # as the format names it, such as BF16
    shape: tuple[int, ...]
    start: int  # bytes into the file, like end
    end: int


class _Described(msgspec.Struct):
    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]


def read_index(path: Path) -> dict[str, Entry]:
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            opening, size = file.read(8), path.stat().st_size
            length = int.from_bytes(opening, "little")
            if not 0 < length <= min(size - 8, _LARGEST_HEADER):
                raise ValueError("it is cut off, or is not a safetensors file")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        entries = {}
        for name, raw in header.items():
            tensor = msgspec.json.decode(raw, type=_Described)
            start, end = (8 + length + offset for offset in tensor.data_offsets)
            entries[name] = Entry(path, tensor.dtype, tensor.shape, start, end)
        _check_layout(entries, 8 + length, size)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise unreadable(path, error) from error
    return entries


def _check_layout(entries: dict[str, Entry], position: int, size: int) -> None:
    """The format has its tensors fill the file, end to end."""
    for start, end in sorted((entry.start, entry.end) for entry in entries.values()):
        if start != position or end < start:
            raise ValueError("its header is damaged")
        position = end
    if position != size:
        raise ValueError(f"it has {size:,} bytes, but its header implies {position:,}")


def unreadable(path: Path, cause: object) -> UsageError:
    return UsageError(f"cannot read the weights in {path}: {cause}")
