"""Entries on disk: damage, eviction, bad folders, and builders that race, freeze or die."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from tokenloom_worker.loading.weight_cache import room, store
from tokenloom_worker.loading.weight_cache.store import Store

MIB = 2**20
VALUES = torch.arange(3 * MIB // 4, dtype=torch.int32)  # more than one write


def build(writer):
    writer.add(torch.ones(3, dtype=torch.uint8))
    return writer.add(VALUES)


def fetch(folder, key="a", limit=100 * MIB, build=build):
    entry = Store(folder, limit).fetch(key, VALUES.nbytes, build)
    return entry and entry.tensor(entry.index)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flipped(place):
    def damage(data):
        data[place] ^= 1
        return data

    return damage


DAMAGE = {
    "a weight": flipped(MIB),
    "the index": flipped(-20),
    "the index's start": flipped(-16),
    "the checksum": flipped(-1),
    "cut": lambda data: data[:MIB],
    "empty": lambda data: b"",
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_built_again(tmp_path, caplog, damage):
    fetch(tmp_path)
    whole = (path := tmp_path / "a.entry").read_bytes()
    path.write_bytes(damage(bytearray(whole)))

    assert torch.equal(values := fetch(tmp_path), VALUES) and values.data_ptr() % 64 == 0
    assert caplog.text.count("is damaged") == 1 and path.read_bytes() == whole


def test_the_least_recently_used_goes_unless_it_is_mapped(tmp_path):
    (tmp_path / "notes.txt").touch()
    mapped = fetch(tmp_path, "a")
    for age, key in ((30, "a"), (20, "b"), (10, "c")):
        fetch(tmp_path, key)
        os.utime(tmp_path / f"{key}.entry", (time.time() - age,) * 2)
    fetch(tmp_path, "b", build=None)

    fetch(tmp_path, "d", limit=10 * MIB)

    assert names(tmp_path) == ["a.entry", "b.entry", "d.entry", "notes.txt"]
    assert fetch(tmp_path, "e", limit=5 * MIB) is None and len(names(tmp_path)) == 4
    shutil.rmtree(tmp_path)
    assert torch.equal(mapped, VALUES)


def test_an_entry_that_outgrows_its_estimate_keeps_to_the_bound(tmp_path):
    assert Store(tmp_path, 2 * MIB).fetch("a", 1, build) is None and not names(tmp_path)


def test_what_a_dead_builder_left_is_cleared(tmp_path):
    for name, age in (("old.partial", 60), ("new.partial", 0)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)

    fetch(tmp_path)

    assert names(tmp_path) == ["a.entry", "new.partial"]


def test_each_bad_folder_costs_one_line(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    assert fetch(tmp_path / "file" / "cache") is None

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def run_out(writer):
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
        try:
            return build(writer)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert fetch(tmp_path, build=run_out) is None
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * MIB))
    assert fetch(tmp_path) is None
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype="tmpfs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    assert fetch(tmp_path / "cache") is None

    causes = ["Not a directory", "File too large", "half of the disk's free room", "on tmpfs"]
    assert all(cause in line for cause, line in zip(causes, caplog.messages, strict=True))
    assert names(tmp_path) == ["file"]


def test_those_that_start_together_build_once(tmp_path):
    builders, together = [], threading.Barrier(4)

    def counted(writer):
        builders.append(writer)
        time.sleep(0.2)
        return build(writer)

    def start(_):
        together.wait()
        return fetch(tmp_path, build=counted)

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(values, VALUES) for values in pool.map(start, range(4)))
    assert len(builders) == 1 and names(tmp_path) == ["a.entry"]


def test_a_slow_builder_is_not_replaced(tmp_path, monkeypatch):
    builders, has_begun = [], threading.Event()
    monkeypatch.setattr(room, "SILENT_SECONDS", 1.0)
    monkeypatch.setattr(store, "_HEARTBEAT_SECONDS", 0.02)

    def slow(writer):
        builders.append(writer)
        has_begun.set()
        time.sleep(1.3)
        return build(writer)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(fetch, tmp_path, build=slow)
        assert has_begun.wait(60)
        assert torch.equal(fetch(tmp_path, build=slow), first.result())
    assert len(builders) == 1


BUILDER = """
import pathlib, sys, torch
from tokenloom_worker.loading.weight_cache.store import Store
def build(writer):
    print(flush=True)
    input()
    return writer.add(torch.zeros(1))
entry = Store(pathlib.Path(sys.argv[1]), 2**30).fetch("a", 1, build)
print(len(entry.tensor(entry.index)))
"""


@pytest.mark.slow
def test_a_frozen_or_killed_builder_is_replaced(tmp_path, monkeypatch):
    def builder(folder):
        command = [sys.executable, "-c", BUILDER, folder]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with builder(tmp_path / "frozen") as frozen, builder(tmp_path / "killed") as killed:
        assert frozen.stdout.readline() == killed.stdout.readline() == "\n"
        killed.kill()
        frozen.send_signal(signal.SIGSTOP)
        try:
            monkeypatch.setattr(store, "_UNLOCKED_SECONDS", 0.1)
            monkeypatch.setattr(room, "SILENT_SECONDS", 1e6)
            assert torch.equal(fetch(tmp_path / "killed"), VALUES)
            monkeypatch.setattr(room, "SILENT_SECONDS", 0.3)
            assert torch.equal(fetch(tmp_path / "frozen"), VALUES)
        finally:
            frozen.send_signal(signal.SIGCONT)

        assert int(frozen.communicate("\n")[0]) == len(VALUES)  # it shares the other's entry
    assert names(tmp_path / "frozen") == names(tmp_path / "killed") == ["a.entry"]
