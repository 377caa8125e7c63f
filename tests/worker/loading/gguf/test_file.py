"""The reader of GGUF files, against the gguf library's and on damaged files."""

import pickle
import random
import struct

import gguf
import pytest
import torch

from harness.models.gguf_files import save_gguf, write_gguf
from tokenloom_service.findings import Fault
from tokenloom_worker.checkpoint.gguf.file import GgufFile

TYPES = {"attn_q": "F16", "attn_k": "BF16", "attn_v": "Q4_0", "ffn_up": "Q5_1", "ffn_down": "MXFP4"}
TABLE = b"token_embd.weight"


def mixed(name):
    return TYPES.get(name.split(".")[-2], "Q8_0")


@pytest.fixture
def path(tmp_path):
    return save_gguf(tmp_path / "m.gguf", types=mixed)


@pytest.fixture
def parts(tmp_path):
    save_gguf(tmp_path / "s.gguf", types=mixed, split_max_tensors=8)
    return sorted(tmp_path.glob("s-*.gguf"))


def test_it_reads_what_the_library_reads(path):
    ours, theirs = pickle.loads(pickle.dumps(GgufFile(path))), gguf.GGUFReader(path)

    fields = {key: f.contents() for key, f in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == fields
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(ours.read(tensor.name).float(), expected)
        assert expected.dim() == 1 or torch.equal(ours.read(tensor.name, 5).float(), expected[5])
    assert ours.read("blk.0.attn_k.weight").dtype == torch.bfloat16


def test_any_part_opens_a_split_model(path, parts):
    whole, split = GgufFile(path), GgufFile(parts[1])

    assert split.paths == parts and list(split.tensors) == list(whole.tensors)
    assert all(torch.equal(split.read_bytes(n), whole.read_bytes(n)) for n in whole.tensors)


def test_a_missing_or_misnamed_part_is_named(parts):
    with pytest.raises(Fault, match=r"alone\.gguf does not fit its header: split.no is 1 and"):
        GgufFile(parts[1].rename(parts[1].with_name("alone.gguf")))
    with pytest.raises(Fault, match=r"s-00002-of-00003\.gguf is missing"):
        GgufFile(parts[0])


def at(marker, skip, layout, value):
    """Overwrites the number that lies `skip` bytes after `marker`."""

    def damage(data):
        start, new = data.index(marker) + len(marker) + skip, struct.pack(layout, value)
        return data[:start] + new + data[start + len(new) :]

    return damage


DAMAGE = {
    r"is cut short: it has \d+ of \d+ bytes": lambda data: data[:-100],
    "ends inside its header, at 900 bytes": lambda data: data[:900],
    "ends inside its header, at 0 bytes": lambda data: b"",
    "is a Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1",
    "not a GGUF file: it starts with b'<htm'": lambda data: b"<html>",
    "in GGML's format": lambda data: b"tjgg" + data[4:],
    "of GGUF version 1": at(b"GGUF", 0, "<I", 1),
    "big-endian": at(b"GGUF", 0, ">I", 3),
    f"claims {2**60} tensors": at(b"GGUF", 4, "<Q", 2**60),
    "its header claims at least": at(b"GGUF", 20, "<Q", 2**62),
    f"'tokenizer.ggml.tokens' claims {2**40} items": at(b"ggml.tokens", 8, "<Q", 2**40),
    "has values of type 9": at(b"ggml.tokens", 4, "<I", 9),
    "claims 4000 dimensions": at(TABLE, 0, "<I", 4000),
    "which no Q8_0 has": at(TABLE, 4, "<Q", 65),
    "does not start where the tensor before ends": at(TABLE, 12, "<Q", 2**50),
    "is of type 99, which is unknown": at(TABLE, 20, "<I", 99),
    "'blk.0.attn_q.weight' twice": lambda data: data.replace(b"0.attn_k.", b"0.attn_q."),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_refused_with_its_cause(path, cause):
    path.write_bytes(DAMAGE[cause](path.read_bytes()))

    with pytest.raises(Fault, match=cause) as refusal:
        GgufFile(path)

    assert str(path) in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_changed_byte_in_the_header_is_read_or_blamed_on_the_file(path):
    data, draw = path.read_bytes(), random.Random(0)
    header_bytes = min(tensor.offset for tensor in GgufFile(path).tensors.values())
    refusals = []
    for at in draw.sample(range(header_bytes), 300):
        path.write_bytes(data[:at] + draw.randbytes(1) + data[at + 1 :])
        try:
            GgufFile(path)
        except Fault as fault:
            refusals.append(str(fault))

    assert len(refusals) > 100
    assert not [text for text in refusals if "Error" in text or "memory" in text]


def test_a_file_that_is_cut_later_is_noticed(path):
    file = GgufFile(path)
    path.write_bytes(path.read_bytes()[:-100])

    with pytest.raises(Fault, match="cut short while it was being read"):
        file.read(list(file.tensors)[-1])


def test_a_type_that_cannot_be_widened_is_named(tmp_path):
    numbers = torch.arange(32, dtype=torch.int32).numpy(), gguf.GGMLQuantizationType.I32
    file = GgufFile(write_gguf(tmp_path / "m.gguf", {}, {"ids": numbers}))

    with pytest.raises(Fault, match="'ids' is of type I32"):
        file.read("ids")
