from types import SimpleNamespace

import psutil
import pytest

from harness.checked_cache import cache_spec
from tests.support.engine.cache_rig import Rig, text
from tokenloom_service.process import ServiceError
from tokenloom_worker import resources
from tokenloom_worker.kv_cache import CacheSpec, LayerGroup, Pool
from tokenloom_worker.loading.sizing import GIB, CacheBudget, context_length, size_cache

MIB = 2**20


def spec_of(full=0, sliding=0, slot_mib=0):
    """With 8 layers, a block takes 1 MiB. A window is 33 blocks."""
    groups = LayerGroup(full, 2048), LayerGroup(sliding, 2048, 512, pool=Pool.WINDOW)
    return CacheSpec(tuple(g for g in groups if g.layers), "float32", 4, slot_mib * MIB // 4)


def pools(spec, available_gib, max_running=64, may_shorten=True, **options):
    """For a context of 1,024 blocks."""
    limits = {"max_running": max_running, "step_tokens": 256}
    budget = CacheBudget(available_bytes=available_gib * GIB, **limits, **options)
    sizes, context = size_cache(budget, spec, 16384, may_shorten)
    taken = sum(count * spec.bytes_in(pool) for count, pool in zip(sizes, Pool, strict=True))
    assert taken <= options.get("wanted_gib", 0.8 * available_gib) * GIB
    return sizes, context


def size(*arguments, **options):
    sizes, context = pools(spec_of(full=8), *arguments, **options)
    return sizes.blocks, context


def test_the_cache_follows_available_memory():
    assert size(16) == (4096, 16384)
    assert size(16, neighbours=4) == (2048, 16384)
    assert size(2) == (1024, 16384)  # more than a quarter, to hold one whole context
    assert size(1000, max_running=2) == (2048, 16384)
    assert size(16, wanted_gib=1.5) == (1536, 16384)


def test_a_small_cache_lowers_the_context_unless_that_was_asked_for(caplog):
    assert size(16, wanted_gib=0.5) == (512, 8192)
    assert "8192 tokens" in caplog.text
    with pytest.raises(ServiceError, match="--max-model-len"):
        size(16, wanted_gib=0.5, may_shorten=False)


def test_windows_give_a_longer_context_and_more_sequences_from_the_same_memory():
    gemma, mistral = spec_of(full=1, sliding=7), spec_of(sliding=8)

    assert size(16, wanted_gib=0.25) == (256, 4096)
    assert pools(gemma, 16, wanted_gib=0.25) == ((746, 186, 0), 11936)
    assert pools(gemma, 16)[0] == (11922, 2978, 0)
    sizes, context = pools(mistral, 16, wanted_gib=0.25)
    assert (sizes.window_blocks, context) == (256, 16384)
    assert sizes.blocks >= 64 * 1024


def test_with_memory_to_spare_another_prompt_leaves_a_chats_window_cached():
    (blocks, windows, _), _ = pools(spec_of(full=1, sliding=7), 1000, max_running=1)
    rig = Rig(cache_spec(window=512), blocks, windows, running=1, step=256)
    for seed in (0, 1):
        rig.add(text(seed, 3000))
        rig.finish()

    assert rig.add(text(0, 3000) + text(2, 9)).cached == 2992


def test_states_get_up_to_half_of_the_cache():
    hybrid = spec_of(full=2, slot_mib=32)

    assert pools(hybrid, 16) == ((8192, 0, 64), 16384)
    assert pools(hybrid, 16, max_running=4) == ((4096, 0, 16), 16384)
    assert pools(hybrid, 16, wanted_gib=0.375) == ((768, 0, 6), 12288)
    with pytest.raises(ServiceError, match="room for 0 tokens"):
        pools(hybrid, 16, wanted_gib=0.05)


@pytest.mark.parametrize("spec", [spec_of(full=1, sliding=7), spec_of(full=1, slot_mib=32)])
def test_a_context_that_was_asked_for_goes_before_room_for_many_sequences(spec, caplog):
    assert pools(spec, 16, wanted_gib=0.2)[1] < 16384
    assert "--max-model-len raises it" in caplog.text and "needs a KV cache" not in caplog.text
    assert pools(spec, 16, wanted_gib=0.2, may_shorten=False)[1] == 16384


def test_impossible_sizes_are_refused():
    with pytest.raises(ServiceError, match=r"4\.0 GiB"):
        size(4, wanted_gib=8)
    with pytest.raises(ServiceError, match="2048 positions"):
        context_length(2048, 4096)


V2 = {
    "proc/self/cgroup": "0::/pod/worker\n",
    "sys/fs/cgroup/pod/worker/memory.max": "max\n",
    "sys/fs/cgroup/pod/worker/memory.current": "500\n",
    "sys/fs/cgroup/pod/worker/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "600\n",
    "sys/fs/cgroup/pod/memory.stat": "inactive_file 90 active_file 60 file_mapped 50",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
# As in Docker: the path is the host's, and the container sees its own group at the mount point.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "600\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 130 total_mapped_file 30",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


def write_all(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def mapping(size, inode, name=f"{'a' * 32}.entry"):
    return f"7f000000-{0x7F000000 + size:x} r--s 00000000 08:01 {inode}    /cache/{name}\n"


def test_of_all_mapped_files_only_weights_count_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    maps = [mapping(100, 1), mapping(100, 1) + mapping(20, 2), mapping(900, 3, "database")]
    write_all(tmp_path, {f"proc/{pid}/maps": lines for pid, lines in enumerate(maps)})

    assert resources.available_memory_bytes(tmp_path) == 880


@pytest.mark.parametrize(("own", "available"), [(50, 500), (350, 200)])
def test_weights_count_even_if_another_container_is_charged(tmp_path, own, available):
    write_all(tmp_path, V2 | {"proc/self/maps": mapping(own, 1)})

    assert resources.available_memory_bytes(tmp_path) == available


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_container_limits_count(tmp_path, files):
    write_all(tmp_path, files)

    assert resources.available_memory_bytes(tmp_path) == 500
    assert resources.available_cores(tmp_path) == 1
