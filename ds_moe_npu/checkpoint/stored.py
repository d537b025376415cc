"""Tensors that stay on disk. They can be cut and joined, and their values are read a chunk at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

CHUNK_BYTES = 8 * 2**20


class Span(NamedTuple):
    """A run of bytes: of a file, of a tensor in row-major order, of one that a function makes, or zeros (None)."""

    source: Path | Tensor | Callable[[], Tensor] | None
    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        start = self.start + offset
        if self.source is None:
            return bytes(size)
        if not isinstance(self.source, Path):
            tensor = self.source if isinstance(self.source, Tensor) else _latest(self.source)
            return tensor.reshape(-1).view(torch.uint8)[start : start + size].numpy().tobytes()
        with self.source.open("rb") as file:
            file.seek(start)
            data = file.read(size)
        if len(data) != size:
            raise ValueError(f"{self.source} became shorter while it was being read.")
        return data


@functools.lru_cache(maxsize=1)
def _latest(compute: Callable[[], Tensor]) -> Tensor:
    return compute().contiguous()


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor whose bytes are the `spans`, one after another."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    spans: tuple[Span, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Stored":
        return cls(tensor.dtype, tuple(tensor.shape), (Span(tensor.detach().contiguous(), 0, tensor.nbytes),))

    @classmethod
    def computed(cls, compute: Callable[[], Tensor], numel: int, dtype: torch.dtype) -> "Stored":
        """A flat tensor that is made when it is read. Only one such tensor is kept in memory."""
        return cls(dtype, (numel,), (Span(compute, 0, numel * dtype.itemsize),))

    @classmethod
    def zeros(cls, numel: int, dtype: torch.dtype) -> "Stored":
        return cls(dtype, (numel,), (Span(None, 0, numel * dtype.itemsize),))

    @classmethod
    def join(cls, parts: Sequence["Stored"]) -> "Stored":
        """The parts, flattened, one after another."""
        if len({part.dtype for part in parts}) != 1:
            raise ValueError("One parameter group has state in several dtypes, which is not supported.")
        spans = tuple(span for part in parts for span in part.spans if span.size)
        return cls(parts[0].dtype, (sum(part.numel for part in parts),), spans)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def cut(self, start: int, stop: int) -> "Stored":
        """As `flatten()[start:stop]`."""
        low, high, spans = start * self.dtype.itemsize, stop * self.dtype.itemsize, []
        for span in self.spans:
            first, last = max(low, 0), min(high, span.size)
            if first < last:
                spans.append(Span(span.source, span.start + first, last - first))
            low, high = low - span.size, high - span.size
        return Stored(self.dtype, (sum(span.size for span in spans) // self.dtype.itemsize,), tuple(spans))

    def shaped(self, shape: Iterable[int]) -> "Stored":
        return replace(self, shape=tuple(shape))

    def chunks(self) -> Iterator[bytes]:
        for span in self.spans:
            for offset in range(0, span.size, CHUNK_BYTES):
                yield span.read(offset, min(CHUNK_BYTES, span.size - offset))

    def load(self) -> Tensor:
        return self.head(self.numel).view(self.shape)

    def head(self, numel: int) -> Tensor:
        """The first values, flat."""
        data = bytearray().join(self.cut(0, numel).chunks())
        return torch.frombuffer(data, dtype=self.dtype) if data else torch.empty(0, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Storage:
    """A record of a `torch.save` archive, of which tensors are views."""

    kind: object  # the storage class that the pickle names
    values: Stored
