from saltgate.engine.cache.hashing import HashChain
from saltgate.engine.cache.pool import BlockPool, SnapshotPool


def hashes(tokens, salt=b"salt", model=b"model"):
    return HashChain(salt, model, 2).blocks(tokens, 0, len(tokens) // 2)


def fill(pool, tokens):
    blocks = pool.acquire(len(tokens) // 2)
    for block, block_hash in zip(blocks, hashes(tokens), strict=True):
        pool.publish(block, block_hash)
    return blocks


def test_a_hash_covers_the_salt_the_model_and_all_before_it():
    variants = [
        hashes([1, 2, 3, 4]),
        hashes([9, 2, 3, 4]),
        hashes([1, 2, 3, 4], salt=b"other"),
        hashes([1, 2, 3, 4], model=b"other"),
        hashes([1, 2, 3, 4], salt=b"ab", model=b"c"),
        hashes([1, 2, 3, 4], salt=b"a", model=b"bc"),
    ]
    assert len({chain[1] for chain in variants}) == len(variants)


def test_blank_blocks_go_first_then_the_tail_of_the_least_recently_used():
    pool = BlockPool(5, 2)
    old, new = fill(pool, [1, 2, 3, 4]), fill(pool, [5, 6, 7, 8])
    pool.release(old)
    pool.release(new)
    pool.acquire(2)
    assert list(map(pool.find, hashes([1, 2, 3, 4]))) == [old[0], None]
    assert list(map(pool.find, hashes([5, 6, 7, 8]))) == new


def test_acquiring_is_all_or_nothing():
    pool = BlockPool(3, 2)
    cached = fill(pool, [1, 2, 3, 4])
    pool.release(cached)
    assert pool.acquire(2, cached) is None
    assert pool.free_blocks == 3
    assert pool.acquire(1, cached)[:2] == cached


def test_the_snapshot_that_saves_least_goes_first_but_none_stays_for_ever():
    pool = SnapshotPool(3, 2)

    def take(name, tokens):
        [page] = pool.acquire(1)
        pool.publish(page, name)
        pool.credit(page, tokens)
        pool.release([page])

    take(b"long", 1000)
    take(b"popular", 100)
    for _ in range(4):
        pool.credit(pool.find(b"popular"), 100)
    there = []
    for turn in range(12):
        take(bytes([turn]), 200)
        there.append([name for name in (b"long", b"popular") if pool.find(name) is not None])
    assert there[2:4] == [[b"long", b"popular"], [b"long"]]
    assert there[-1] == []
