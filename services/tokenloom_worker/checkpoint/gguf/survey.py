"""Reads every tensor of a GGUF model once, to hash it and to find values that are not finite."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tokenloom_worker.checkpoint.faults import blaming
from tokenloom_worker.checkpoint.files import Summary, read_into
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.gguf.header import GgufTensor
from tokenloom_worker.checkpoint.mismatches import extremes

_PIECE_BYTES = 2**22
# Where a block keeps its float16 scales. The block's weights are finite if its scales are.
_SCALES = {
    GGMLQuantizationType[name]: place
    for names, place in (
        ("Q4_0 Q5_0 Q8_0 IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS", slice(0, 2)),
        ("Q4_1 Q5_1 Q4_K Q5_K", slice(0, 4)),
        ("Q3_K Q6_K TQ1_0 TQ2_0", slice(-2, None)),
        ("Q2_K", slice(-4, None)),
    )
    for name in names.split()
}


def survey(file: GgufFile, threads: int) -> dict[str, Summary]:
    """By GGUF name. How the model is split into files does not matter."""
    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(file.tensors, pool.map(_summary, file.tensors.values()), strict=True))


def _summary(tensor: GgufTensor) -> Summary:
    digest, found = hashlib.sha256(f"{tensor.type.name} {tensor.shape}".encode()), []
    block_bytes = GGML_QUANT_SIZES[tensor.type][1]
    step = _PIECE_BYTES // block_bytes * block_bytes
    buffer = torch.empty(min(step, tensor.nbytes), dtype=torch.uint8)
    with blaming("files", tensor.path), tensor.path.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, tensor.nbytes, step):
            piece = buffer[: tensor.nbytes - start]
            read_into(piece, file)
            digest.update(piece.numpy().data)
            found.append(extremes(_floats(piece.view(-1, block_bytes), tensor)))
    return Summary(digest.hexdigest(), extremes(torch.cat(found)))


def _floats(blocks: torch.Tensor, tensor: GgufTensor) -> torch.Tensor:
    if tensor.dtype:
        return blocks.view(tensor.dtype)
    if tensor.type in _SCALES:
        return blocks[:, _SCALES[tensor.type]].contiguous().view(torch.float16)
    return torch.empty(0)
