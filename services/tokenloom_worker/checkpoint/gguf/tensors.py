"""A GGUF file's tensors with the names, shapes and values that they have in transformers."""

from collections.abc import Callable

import torch

from tokenloom_worker.checkpoint.gguf.architectures import origins_of
from tokenloom_worker.checkpoint.gguf.architectures.origin import Origin
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.quant.encodings import Encoded, Encoding


class GgufTensors:
    """A TensorSource for the model that `config_of` describes."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.origins = origins_of(file)
        self.shapes = {
            name: (origin.entries, *origin.shape) if origin.entries else origin.shape
            for name, origin in self.origins.items()
        }

    def read(self, name: str, index: int | None = None) -> torch.Tensor:
        origin = self.origins[name]
        if index is None and origin.entries:
            return torch.stack([self._restored(origin, n) for n in range(origin.entries)])
        if index is None or origin.entries:
            return self._restored(origin, index)
        if self._is_as_stored(origin):  # a table of embeddings can take gigabytes
            return self._file.read(origin.names[0], index)
        return self._restored(origin, None)[index]

    def encoding(self, name: str) -> Encoding | None:
        """None unless the tensor is a matrix, or a stack, whose rows all have one encoding."""
        origin = self.origins[name]
        first, *others = (self._file.tensors[part].encoding for part in origin.names)
        if len(origin.shape) != 2 or origin.undo or any(other != first for other in others):
            return None
        return first

    def read_encoded(self, name: str, index: int | None = None) -> Encoded:
        """The matrix, or that entry of a stack, as [outputs, inputs] whatever `shapes` says."""
        origin, encoding = self.origins[name], self.encoding(name)
        assert encoding and (index is None) == (origin.entries is None)
        return Encoded(encoding, _rows(origin, index, self._file.read_encoded), origin.order)

    def release(self, name: str) -> None:
        """Nothing is held."""

    def same(self, first: str, second: str) -> bool:
        return first == second or torch.equal(self.read(first), self.read(second))

    def _restored(self, origin: Origin, entry: int | None) -> torch.Tensor:
        tensor = _rows(origin, entry, self._file.read)
        if origin.order is not None:
            tensor = tensor[:, origin.order.argsort()]
        if origin.undo:
            tensor = origin.undo(tensor.float())
        return tensor.mT if origin.transposed else tensor.reshape(origin.shape)

    def _is_as_stored(self, origin: Origin) -> bool:
        steps = origin.entry, origin.rows, origin.order, origin.undo
        stored = self._file.tensors[origin.names[0]].shape
        return stored == origin.shape and all(step is None for step in steps)


def _rows(
    origin: Origin, entry: int | None, read: Callable[[str, int | None], torch.Tensor]
) -> torch.Tensor:
    """Reorders rows, which works alike for floats and for quantised blocks."""
    parts = [read(name, origin.entry if entry is None else entry) for name in origin.names]
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    return whole if origin.rows is None else whole.index_select(0, origin.rows)
