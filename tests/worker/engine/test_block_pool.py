from collections import Counter
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from tokenloom_worker.engine.cache.block_pool import BlockPool

SIZE = 8
# Take a chain of contents (a string's prefixes are its digests), or release the nth holding.
ACTIONS = st.lists(st.text("ab", min_size=1, max_size=5) | st.integers(0, 9), max_size=60)


def digests(text):
    return [text[: n + 1].encode() for n in range(len(text))]


def fill(pool, text):
    shared = pool.find(digests(text))
    blocks = pool.take(len(text) - len(shared), shared)
    for block, digest in list(zip(blocks or [], digests(text), strict=False))[len(shared) :]:
        pool.publish(block, digest)
    return shared, blocks


def write(content, digest, block):
    content[block] = digest


@given(ACTIONS)
def test_blocks_are_never_lost_overwritten_in_use_or_found_stale(actions):
    pool, held, content = BlockPool(SIZE), [], {}
    for action in actions:
        in_use = Counter(block for blocks in held for block in blocks)
        assert pool.used == len(in_use)
        if isinstance(action, int):
            if held:
                pool.release(held.pop(action % len(held)))
            continue
        shared, blocks = fill(pool, action)
        assert [content[block] for block in shared] == digests(action)[: len(shared)]
        fits = len(in_use.keys() | shared) + len(action) - len(shared) <= SIZE
        assert (blocks is not None) == fits
        if blocks:
            assert not in_use.keys() & blocks[len(shared) :]
            content.update(zip(blocks, digests(action), strict=True))
            held.append(blocks)

    for blocks in held:
        pool.release(blocks)
    assert sorted(pool.take(SIZE)) == list(range(SIZE))


@given(ACTIONS, st.lists(st.text("abc", min_size=1, max_size=5), max_size=60), st.integers(0, SIZE))
def test_copies_stay_within_their_share_and_take_nothing_that_is_in_use(actions, copied, most):
    pool, held, content = BlockPool(SIZE), [], {}
    for now, (action, text) in enumerate(zip(actions, copied, strict=False)):
        in_use = {block for blocks in held for block in blocks}
        for digest in digests(text):
            if not pool.find([digest]) and pool.has_room_for_a_copy(most, now - 2):
                pool.add_copy(digest, most, now, partial(write, content, digest))
                assert in_use.isdisjoint(pool.find([digest]))
        pool.renew(pool.find(digests(text)), now)
        assert pool.copies <= most
        if isinstance(action, str):
            shared, blocks = fill(pool, action)
            assert [content[block] for block in shared] == digests(action)[: len(shared)]
            assert blocks or len(in_use.union(shared)) + len(action) - len(shared) > SIZE
            content.update(zip(blocks or [], digests(action), strict=False))
            held.append(blocks or [])
        elif held:
            pool.release(held.pop(action % len(held)))

    for blocks in held:
        pool.release(blocks)
    assert (sorted(pool.take(SIZE)), pool.copies) == (list(range(SIZE)), 0)


def test_a_copy_replaces_only_a_stale_copy():
    pool = BlockPool(SIZE)
    pool.add_copy(b"a", 1, 100, lambda block: None)
    assert not pool.has_room_for_a_copy(1, stale_before=99)
    assert pool.has_room_for_a_copy(1, stale_before=101)

    pool.add_copy(b"b", 1, 111, lambda block: None)

    assert [len(pool.find([digest])) for digest in (b"a", b"b")] == [0, 1]


def test_eviction_takes_the_least_recently_used_and_tails_before_heads():
    pool = BlockPool(4)
    for text in ("aa", "bb", "aa"):
        pool.release(fill(pool, text)[1])

    pool.take(1)

    assert [len(pool.find(digests(text))) for text in ("aa", "bb")] == [2, 1]


def test_blank_blocks_are_reused_before_untouched_ones():
    pool = BlockPool(100)
    for _ in range(50):
        blocks = pool.take(2)
        pool.release(blocks)

    assert sorted(blocks) == [0, 1]
