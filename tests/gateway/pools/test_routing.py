import random
from collections import Counter

from saltgate.gateway.backends.routing.prefix_keys import SOUGHT, STORED, offsets_before, prefix_keys
from saltgate.gateway.backends.routing.router import CachedPrefix, Router


def test_keys_miss_little_of_a_shared_prefix():
    chance = random.Random(0)
    for _ in range(2000):
        earlier = chance.randrange(1, 8192)
        shared = chance.choice([earlier, chance.randint(1, earlier)])
        later = shared + chance.randrange(1 << chance.randrange(12))
        common = offsets_before(earlier, 1, STORED) & offsets_before(later, 1, SOUGHT)
        found = max(offset for offset in common if offset <= shared)
        assert found > shared / 2
        assert shared - found <= max(2 * (earlier - shared), (later - shared) / 3)
    assert len(offsets_before(131_071, 16, STORED)) < 30


def test_keys_are_of_the_salt_and_the_prefix_alone():
    tokens = list(range(64))
    keys = prefix_keys(tokens, b"a", [16, 32, 64])
    assert prefix_keys([*tokens[:32], 7], b"a", [32]) == {32: keys[32]}
    assert not set(keys.values()) & set(prefix_keys(tokens, b"b", keys).values())


def test_a_holder_keeps_a_request_until_it_is_much_busier_and_longer_for_more_tokens():
    def chosen(tokens, load):
        return Router().choose({0: load, 1: 0}, {0: CachedPrefix(tokens, b"key")})

    assert [chosen(256, 5), chosen(256, 8), chosen(16_384, 30), chosen(16_384, 40)] == [0, 1, 0, 1]


def test_a_lone_conversation_stays_and_a_prefix_that_all_begin_with_spreads():
    router, idle = Router(), dict.fromkeys(range(4), 0)
    assert {router.choose(idle, {2: CachedPrefix(100 * turn, bytes([turn]))}) for turn in range(1, 50)} == {2}
    router, held, taken = Router(), {}, Counter()
    for _ in range(100):
        taken[number := router.choose(idle, held)] += 1
        held[number] = CachedPrefix(2000, b"system")
    assert list(taken.values()) == [25] * 4
