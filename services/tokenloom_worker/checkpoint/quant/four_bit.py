"""AWQ's, GPTQ's and compressed-tensors' 4-bit matrices, in which a weight is (code - zero) * scale.

Each packs eight codes into a 32-bit word, and has a scale for each group of a row's inputs.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch

from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.faults import COPY_AGAIN
from tokenloom_worker.checkpoint.quant.encodings import Encoded, Encoding, in_halves, in_pairs

Read = Callable[[str], torch.Tensor]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs within their word


class Packing(Enum):
    AWQ = "awq"
    GPTQ = "gptq"  # stores each zero point less one
    GPTQ_V2 = "gptq_v2"
    COMPRESSED = "compressed-tensors"


def packing_of(method: str | None, fields: Mapping[str, Any]) -> Packing | None:
    """Reads a quantization_config's fields. None for a variant that needs its own package."""
    if method == "compressed-tensors":
        groups = (fields.get("config_groups") or {}).values()
        plain = fields.get("format") == "pack-quantized" and all(map(_is_w4a16, groups))
        plain = plain and (fields.get("sparsity_config") or {}).get("format", "dense") == "dense"
        extras = fields.get("kv_cache_scheme") or fields.get("transform_config")
        return Packing.COMPRESSED if plain and not extras else None
    overrides = (fields.get("dynamic") or {}).values()  # for some modules
    if not all(
        _fits(own.get("bits"), own) for own in (fields, *({**fields, **o} for o in overrides))
    ):
        return None
    layout = str(fields.get("checkpoint_format") or fields.get("format") or "").lower()
    if method == "awq" and str(fields.get("version") or layout or "gemm").lower() == "gemm":
        return Packing.AWQ if fields.get("zero_point", True) else None
    if method == "gptq" and fields.get("pack_dtype", "int32") == "int32":
        return {"": Packing.GPTQ, "gptq": Packing.GPTQ, "gptq_v2": Packing.GPTQ_V2}.get(layout)
    return None


def reorders_inputs(fields: Mapping[str, Any]) -> bool:
    weights = (group.get("weights") or {} for group in (fields.get("config_groups") or {}).values())
    return bool(fields.get("desc_act")) or any(
        w.get("actorder") in ("group", "dynamic", True) for w in weights
    )


def _is_w4a16(group: Mapping[str, Any]) -> bool:
    weights = group.get("weights") or {}
    return (
        _fits(weights.get("num_bits"), weights)
        and weights.get("type") == "int"
        and weights.get("strategy") in ("group", "channel")
        and not (group.get("input_activations") or group.get("output_activations"))
    )


def _fits(bits: Any, fields: Mapping[str, Any]) -> bool:
    return bool(bits == 4 and max(fields.get("group_size") or 0, 0) % 32 == 0)


class FourBit(NamedTuple):
    packing: Packing
    shape: tuple[int, int]  # [outputs, inputs]
    group: int
    codes: str  # the stored tensors' names
    scales: str
    zeros: str | None  # without this tensor, every zero point is 8
    groups: str | None  # each input's group, if the inputs may be out of order
    unused: str | None = None

    @property
    def parts(self) -> list[str]:
        return [n for n in (self.codes, self.scales, self.zeros, self.groups, self.unused) if n]

    @property
    def encoding(self) -> Encoding:
        return Encoding.W4_G32 if self.group % 128 or self.shape[1] % 128 else Encoding.W4_G128

    def widened(self, read: Read) -> torch.Tensor:
        (codes, scales, zeros), groups = self._unpack(read), self._groups(read)
        return (codes.float() - zeros.float()[:, groups]).mul_(scales[:, groups])

    def encoded(self, read: Read) -> Encoded:
        (codes, scales, zeros), size = self._unpack(read), self.encoding.block_weights
        order = self._groups(read).argsort(stable=True)
        in_order = torch.equal(order, torch.arange(len(order)))
        headers = torch.cat([scales[..., None].view(torch.uint8), zeros[..., None]], dim=-1)
        blocks = in_halves((codes if in_order else codes[:, order]).unflatten(1, (-1, size)))
        headers = headers.repeat_interleave(self.group // size, dim=1)[:, : blocks.shape[1]]
        blocks = torch.cat([headers, blocks], dim=-1)
        return Encoded(self.encoding, blocks.flatten(1), None if in_order else order)

    def _groups(self, read: Read) -> torch.Tensor:
        in_order = torch.arange(self.shape[1]) // self.group
        groups = read(self.groups).long() if self.groups else in_order
        if not torch.equal(groups.sort().values, in_order):
            message = f"{self.groups} does not put {self.group} inputs into each group"
            raise Fault("weights", message, COPY_AGAIN)
        return groups

    def _unpack(self, read: Read) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Codes [outputs, inputs], and then scales and zero points [outputs, groups]."""
        codes, scales = read(self.codes), read(self.scales).float()
        if self.packing is Packing.COMPRESSED:
            zeros = _nibbles(read(self.zeros).T).T if self.zeros else torch.full(scales.shape, 8)
            return _nibbles(codes), scales, zeros[: len(scales)].byte()
        assert self.zeros
        scales, zeros = scales.T.contiguous(), read(self.zeros)
        if self.packing is Packing.AWQ:
            return _awq_rows(codes), scales, _awq_rows(zeros)
        zeros = zeros + 0x11111111 if self.packing is Packing.GPTQ else zeros
        return _nibbles(codes.T), scales, _nibbles(zeros).T


def find_four_bit(tensors: Mapping[str, torch.Tensor], packing: Packing) -> dict[str, FourBit]:
    """The 4-bit matrices, by their names in a plain checkpoint. Only shapes are looked at.

    Tensors whose shapes do not fit each other are left out, and are then reported by name.
    """
    compressed, found = packing is Packing.COMPRESSED, {}
    suffixes = ("qweight", "scales", "qzeros", "g_idx")
    if compressed:
        suffixes = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")
    for name in [name for name in tensors if name.endswith(f".{suffixes[0]}")]:
        module = name.removesuffix(suffixes[0])
        names = [module + s if module + s in tensors else None for s in (*suffixes, "weight_shape")]
        codes, scales, zeros, groups = (n and tuple(tensors[n].shape) for n in names[:4])
        if not (names[1] and codes and scales and len(codes) == len(scales) == 2 and all(scales)):
            continue
        outputs, count = scales if compressed else reversed(scales)
        inputs = {Packing.COMPRESSED: 8 * codes[1], Packing.AWQ: codes[0]}.get(
            packing, 8 * codes[0]
        )
        words = -(-outputs // 8)
        fitting_zeros = ((words, count), None) if compressed else ((count, words),)
        group = _group_size(inputs, count, may_be_ragged=bool(groups))
        sizes_fit = 8 * tensors[name].numel() == outputs * inputs and inputs % 32 == group % 32 == 0
        if group and sizes_fit and zeros in fitting_zeros and groups in (None, (inputs,)):
            sizes = (outputs, inputs), group
            found[f"{module}weight"] = FourBit(packing, *sizes, name, names[1], *names[2:])
    return found


def _group_size(inputs: int, count: int, may_be_ragged: bool) -> int:
    """0 if no size fits. GPTQ uses a power of two, and may leave the last group short."""
    power = 1 << (-(-inputs // count) - 1).bit_length()
    if may_be_ragged and -(-inputs // power) == count:
        return power
    return 0 if inputs % count else inputs // count


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    return in_pairs(words.contiguous().view(torch.uint8))


def _awq_rows(words: torch.Tensor) -> torch.Tensor:
    """[columns, outputs / 8] becomes [outputs, columns]."""
    shifts = 4 * torch.tensor(_AWQ_PLACES, dtype=torch.int32)[:, None]
    return (words.T.contiguous()[:, None] >> shifts).byte().bitwise_and_(15).flatten(0, 1)
