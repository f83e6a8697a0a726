"""Reads parts of the tensors in safetensors files and in those of `torch.save`.

Nothing is mapped: that fails for a file larger than memory, and is slow over NFS.
"""

import math
import pickle
import struct
import weakref
import zipfile
from collections.abc import Iterable
from io import BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from model_specs.checkpoint.files import refuse_lfs_pointer
from model_specs.checkpoint.tensor_index import Entry, read_index, unreadable

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BUFFER = 32 << 20  # bytes that are read at once
_WORTH_A_SEEK = 1 << 17  # rows shorter than this are read whole, and then cut


class TensorFiles:
    def __init__(self, paths: Iterable[Path], device: torch.device) -> None:
        self.tensors: dict[str, Entry | Tensor] = {}  # a Tensor, where its file had to be loaded
        for path in paths:
            self.tensors |= read_index(path) if path.suffix == ".safetensors" else _pickled(path)
        self._device = device
        self._opened: dict[Path, BufferedReader] = {}
        self._buffer = torch.empty(_BUFFER, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype:
        entry = self.tensors[name]
        if isinstance(entry, Tensor):
            return entry.dtype
        if entry.dtype not in _DTYPES:
            raise unreadable(entry.path, f"{name} is stored as {entry.dtype}")
        return _DTYPES[entry.dtype]

    def read(self, name: str, dim: int = -1, part: range | None = None) -> Tensor:
        """A new tensor on the device, with `part` of the dimension `dim`, or with all."""
        entry = self.tensors[name]
        if isinstance(entry, Tensor):
            entry = cut(entry, dim, part)
            return entry.to(self._device, copy=True, memory_format=torch.contiguous_format)
        if part and part.step > 1:
            span = range(part.start, part[-1] + 1)
            return cut(self.read(name, dim, span), dim, range(0, len(span), part.step))
        dtype, shape, size = self.dtype(name), list(entry.shape), entry.end - entry.start
        if size != math.prod(shape) * dtype.itemsize:
            raise unreadable(entry.path, f"the size of {name} does not fit its shape")
        # The bytes are `rows` rows, of which the same columns are wanted.
        rows, columns = 1, range(size)
        if part is not None:
            rows, unit = math.prod(shape[:dim]), math.prod(shape[dim:][1:]) * dtype.itemsize
            columns, shape[dim] = range(part.start * unit, part.stop * unit), len(part)
        out = torch.empty(shape, dtype=dtype, device=self._device)
        if out.numel():
            try:
                target = out.view(-1).view(torch.uint8).view(rows, -1)
                self._fill(target, self._open(entry.path), entry.start, size // rows, columns)
            except OSError as error:
                raise unreadable(entry.path, error) from error
        return out

    def _open(self, path: Path) -> BufferedReader:
        """Once, since each opening asks an NFS server, and a model has many thousand tensors."""
        if path not in self._opened:
            self._opened[path] = path.open("rb")
            weakref.finalize(self, self._opened[path].close)
        return self._opened[path]

    def _fill(
        self, out: Tensor, file: BufferedReader, start: int, width: int, columns: range
    ) -> None:
        if len(out) > 1 and width < _WORTH_A_SEEK:
            for row in range(0, len(out), _BUFFER // width):
                band = out[row : row + _BUFFER // width]
                whole = self._bytes(file, start + row * width, len(band) * width)
                band.copy_(whole.view(-1, width)[:, columns.start : columns.stop])
            return
        for row, values in enumerate(out):
            for column in range(0, len(columns), _BUFFER):
                piece = values[column : column + _BUFFER]
                piece.copy_(self._bytes(file, start + row * width + columns[column], len(piece)))

    def _bytes(self, file: BufferedReader, offset: int, count: int) -> Tensor:
        """Valid until the next call."""
        file.seek(offset)
        if file.readinto(self._buffer[:count].numpy().data) != count:
            raise OSError("it became shorter while it was read")
        return self._buffer[:count]


def cut(whole: Tensor, dim: int, part: range | None) -> Tensor:
    """`dim` is counted from the last."""
    if part is None:
        return whole
    return whole.movedim(dim, 0)[part.start : part.stop : part.step].movedim(0, dim)


def _pickled(path: Path) -> dict[str, Entry | Tensor]:
    """`weights_only` builds tensors and plain containers, and runs none of the file's code."""
    refuse_lfs_pointer(path)
    try:
        if zipfile.is_zipfile(path) and (entries := _in_place(path)):
            return dict(entries)
        return dict(_load(path, "cpu"))
    except pickle.UnpicklingError as error:
        cause = "it is damaged, or holds more than tensors, and pickled code is never run"
        raise unreadable(path, cause) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise unreadable(path, str(error).partition("\n")[0] or "it is cut off") from error


def _load(path: Path, device: str) -> dict[str, Tensor]:
    state = torch.load(path, device, weights_only=True)
    if not isinstance(state, dict) or not all(isinstance(x, Tensor) for x in state.values()):
        raise ValueError("it is not a state dict, with a tensor under each name")
    return {str(name): tensor.detach() for name, tensor in state.items()}


def _in_place(path: Path) -> dict[str, Entry] | None:
    """None unless each tensor lies in the archive in one piece, as it usually does."""
    records = set()  # where each starts, and its size
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for record in archive.infolist():
            file.seek(record.header_offset + 26)  # the lengths of its name and its extra field
            start = record.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            records.add((start, record.file_size))
            if record.compress_type != zipfile.ZIP_STORED:
                return None
    entries = {}
    for name, tensor in _load(path, "meta").items():
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", -1)
        if (start, storage.nbytes()) not in records or not tensor.is_contiguous():
            return None
        start += int(tensor.storage_offset()) * tensor.itemsize
        dtype = _NAMES.get(tensor.dtype, str(tensor.dtype))
        entries[name] = Entry(path, dtype, tuple(tensor.shape), start, start + tensor.nbytes)
    return entries
