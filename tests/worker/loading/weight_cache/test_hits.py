"""A start from the cache has the bits of one without it, and no change to a model is missed."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness.models.checkpoints import (
    edit_json,
    edit_weights,
    logits_after,
    save_adapter,
    save_checkpoint,
    served,
    tiny_model,
)
from harness.models.gguf_files import blocky_model, mixed_types, save_gguf
from tests.support.engine.thread_ranks import use_threads
from tests.worker.loading import test_four_bit
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.checkpoint.files import WeightFiles
from tokenloom_worker.checkpoint.gguf.file import GgufFile
from tokenloom_worker.checkpoint.gguf.model import GgufModel
from tokenloom_worker.checkpoint.tensors import FileTensors
from tokenloom_worker.loading import checkpoint
from tokenloom_worker.loading.weight_cache import packed, surveys

IDS = list(range(5, 25))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    use_threads(monkeypatch)
    monkeypatch.setattr(checkpoint, "default_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def start(path, **settings):
    time.sleep(0.03)  # the times of a file that has just been written are not trusted
    return served(path, **{"threads": 1, "weight_cache_gb": 1} | settings)


def outcome(path, **settings):
    model = start(path, **settings)
    logits = logits_after(model, IDS)
    assert np.isfinite(logits).all()
    return model.info.model_fingerprint, model.info.numerics_id, logits.tobytes()


def family(name, **shape):
    return lambda folder: save_checkpoint(folder, tiny_model(name, **shape))


def tied_and_stored_twice(folder):
    save_checkpoint(folder, tiny_model(tie_word_embeddings=True))
    edit_weights(
        folder, lambda w: w.update({"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    )
    return folder


def in_gguf(folder):
    model = blocky_model(hidden_size=96, tie_word_embeddings=True)
    return save_gguf(folder.with_suffix(".gguf"), model, mixed_types)


def in_four_bits(name):
    return lambda folder: test_four_bit.save(folder, name) and folder


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("save", "settings"),
    [
        pytest.param(family("qwen2"), {}, id="biases"),
        pytest.param(tied_and_stored_twice, {"tensor_parallel": 2}, id="tied, on two ranks"),
        pytest.param(family("qwen3_moe"), {}, id="experts"),
        slow(family("gpt_oss"), {}, id="stacked experts"),
        slow(family("qwen3_5"), {}, id="recurrences"),
        slow(family("gemma4"), {}, id="per-layer inputs"),
        slow(family("llama"), {"quantize": "int8"}, id="int8"),
        slow(in_gguf, {}, id="gguf"),
        slow(in_gguf, {"tensor_parallel": 2}, id="gguf, on two ranks"),
        slow(in_four_bits("awq"), {}, id="awq"),
        slow(in_four_bits("asymmetric, reordered"), {}, id="reordered inputs"),
    ],
)
def test_a_second_start_reads_no_tensor(tmp_path, monkeypatch, save, settings):
    path = save(tmp_path / "model")
    expected = outcome(path, weight_cache_gb=0, **settings)
    assert not (tmp_path / "cache").exists()
    assert outcome(path, **settings) == expected

    for reader in ((FileTensors, "_read_stored"), (GgufFile, "read_bytes")):
        monkeypatch.delattr(*reader)
    for files in (WeightFiles, GgufModel):
        monkeypatch.delattr(files, "survey")

    assert outcome(path, **settings) == expected


def flip_a_weight(folder):
    """In place, and with the modification time set back."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 0x40]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_no_change_is_missed(tmp_path):
    seen = [outcome(folder := save_checkpoint(tmp_path / "model"))]

    for change, settings in [
        (lambda _: None, {"dtype": "bfloat16"}),
        (flip_a_weight, {}),
        (lambda _: edit_json(folder / "config.json", tie_word_embeddings=True), {}),
    ]:
        change(folder)
        new = outcome(folder, **settings)
        assert new not in seen and new == outcome(folder, weight_cache_gb=0, **settings)
        seen.append(new)


def test_files_with_coarse_times_are_hashed_at_every_start(tmp_path, monkeypatch):
    def as_in_an_image(paths):
        return [stamp._replace(changed_ns=0) for stamp in stamps_of(paths)]

    stamps_of = surveys.stamps_of
    for module in (surveys, packed):
        monkeypatch.setattr(module, "stamps_of", as_in_an_image)
    before = outcome(folder := save_checkpoint(tmp_path / "model"))

    flip_a_weight(folder)

    assert outcome(folder) == outcome(folder, weight_cache_gb=0) != before


def test_another_library_has_another_entry_and_another_path_has_not(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    start(folder := save_checkpoint(tmp_path / "model"))
    start(shutil.copytree(folder, tmp_path / "copy"))
    assert caplog.text.count("packing the weights") == 1

    monkeypatch.setattr(packed, "version", lambda _: "99")
    start(folder)

    assert caplog.text.count("packing the weights") == 2


def test_a_file_that_changes_while_it_is_packed_leaves_no_entry(tmp_path, monkeypatch, cache):
    def write(*arguments):
        flip_a_weight(folder)
        return unchanged(*arguments)

    folder, unchanged = save_checkpoint(tmp_path / "model"), packed._write
    monkeypatch.setattr(packed, "_write", write)

    with pytest.raises(ServiceError, match="changed while it was being read"):
        start(folder)
    assert len(list(cache.iterdir())) == 1  # the survey, which no file matches now


def test_a_remembered_survey_still_finds_weights_that_overflow(tmp_path):
    folder = save_checkpoint(tmp_path / "model")
    edit_weights(folder, lambda weights: weights["lm_head.weight"][-1].fill_(1e6))
    start(folder)

    with pytest.raises(ServiceError, match="in float16, 1 tensor has NaN"):
        start(folder, dtype="float16")


def test_a_replica_needs_no_memory_for_weights_that_are_mapped(tmp_path, monkeypatch, cache):
    folder = save_checkpoint(tmp_path / "model", tiny_model(intermediate_size=4096))
    first = start(folder)
    mapped = [m for m in psutil.Process().memory_maps(False) if Path(m.path).parent == cache]
    assert len(mapped) == 1 and mapped[0].perms == "r--s" and mapped[0].rss > 2**22
    assert resources._mapped_weight_bytes(Path("/"), "self") >= mapped[0].size
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: 2**21)

    second = start(folder)

    assert np.array_equal(logits_after(first, IDS), logits_after(second, IDS))
    with pytest.raises(ServiceError, match="too little memory"):
        start(folder, dtype="bfloat16")


def test_without_room_the_model_still_serves(tmp_path, cache, caplog):
    folder = save_checkpoint(tmp_path / "model")

    assert outcome(folder, weight_cache_gb=2e-4) == outcome(folder, weight_cache_gb=0)
    assert caplog.text.count("--weight-cache-gb is 0.0002 GiB") == 1
    assert not list(cache.glob("*.partial"))


@pytest.mark.slow
def test_an_adapter_never_gets_the_weights_of_its_base(tmp_path):
    adapter, _ = save_adapter(tmp_path)
    base = outcome(tmp_path / "base")

    assert outcome(adapter) == outcome(adapter) == outcome(adapter, weight_cache_gb=0) != base
