"""What a Redis URL may say, and where in a cluster the shards lie."""

from collections import Counter

import pytest
from redis.asyncio import SSLConnection
from redis.crc import key_slot

from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.ids import new_id
from saltgate.gateway.redis_servers.sharding import SLOTS, hash_tag, shard_of, slot_of
from saltgate.gateway.redis_servers.url import DEFAULT_SHARDS, MOST_SHARDS, RedisUrl, RedisUrlError


def test_a_cluster_has_several_hosts_and_a_number_of_shards():
    url = RedisUrl.parse("valkeys+cluster://app:p%40ss@[::1]:7000,db.example,10.0.0.1:7001?shards=6")
    assert [str(seed) for seed in url.seeds] == ["[::1]:7000", "db.example:6379", "10.0.0.1:7001"]
    connection = url.connection(url.seeds[0])
    assert (url.shards, type(connection), connection.host, connection.port) == (6, SSLConnection, "::1", 7000)
    assert (connection.username, connection.password) == ("app", "p@ss")
    assert "p@ss" not in repr(url)


@pytest.mark.parametrize(
    "url", ["redis://a:1/0?password=p@ss", "redis://:p@ss@a:1/0", "unix://:p@ss@/run/a@b"]
)
def test_an_at_sign_that_cannot_mislead_is_accepted(url):
    assert RedisUrl.parse(url).options["password"] == "p@ss"


def test_sentinels_have_their_own_user_and_password():
    login = "sentinel_username=watcher&sentinel_password=hunter3"
    url = RedisUrl.parse(f"redis+sentinel://app:hunter2@a,b:5000/my%20service/3?{login}")
    assert (url.seeds, url.service, url.shards) == ((("a", 26379), ("b", 5000)), "my service", 1)
    data, sentinel = url.connection(url.seeds[0]), url.sentinel_connection(url.seeds[0])
    assert (data.username, data.password, data.db) == ("app", "hunter2", 3)
    assert (sentinel.username, sentinel.password, sentinel.db) == ("watcher", "hunter3", 0)
    assert "hunter" not in repr(url)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://:hunter2@a", "or begin with redis+sentinel://"),
        ("redis://:hunter2@a:1,b:2", "or begin with redis+sentinel://"),
        ("redis://:hunter2@a?shards=2", "unknown option 'shards'"),
        ("redis+cluster://:hunter2@", "must look like redis+cluster://"),
        ("redis+cluster://:hunter2@a,,b", "must look like redis+cluster://"),
        ("redis+cluster://:hunter2@a:70000", "must look like redis+cluster://"),
        ("redis+cluster://:hunter2@::1:7000", "must look like redis+cluster://"),
        ("redis+cluster://app:12/hunter2@a", "percent-encode its password"),
        ("redis://:12/hunter2@a", "percent-encode its password"),
        ("redis://app:12?hunter2@a", "percent-encode its password"),
        ("redis+cluster://:hunter2@a/1", "only database 0"),
        ("redis+cluster://:hunter2@a?shards=0", "from 1 to"),
        ("redis+cluster://:hunter2@a?shards=many", "from 1 to"),
        ("redis+cluster://a?sentinel_password=hunter2", "unknown option 'sentinel_password'"),
        ("redis+cluster://a?socket_timeout=hunter2", "invalid value for 'socket_timeout'"),
        ("redis+sentinel://:hunter2@a", "/service"),
        ("redis+sentinel://:hunter2@a/service/first", "/service/0"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, words):
    with pytest.raises(RedisUrlError) as error:
        RedisUrl.parse(url)
    assert words in str(error.value)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("primaries", "shards"), [(3, DEFAULT_SHARDS), *((n, 12) for n in (2, 3, 4, 6, 12))])
def test_equal_ranges_of_slots_get_equal_shares_of_the_tenants(primaries, shards):
    slots = [key_slot(f"a:{{{hash_tag(shard, shards)}}}:b".encode()) for shard in range(shards)]
    assert set(Counter(slot * primaries // SLOTS for slot in slots).values()) == {shards // primaries}
    tenants = [new_id("ten", system_clock()) for _ in range(1000)]
    shares = Counter(slots[shard_of(tenant, shards)] * primaries // SLOTS for tenant in tenants)
    assert max(shares.values()) < 1000 / primaries + 100


def test_tenants_and_shards_stay_where_running_workers_expect_them():
    assert [shard_of(f"ten_{number}", 12) for number in range(4)] == [2, 4, 2, 1]
    assert (hash_tag(0, 12), slot_of(hash_tag(11, 12))) == ("0/12.19", 15716)
    assert len({slot_of(hash_tag(shard, MOST_SHARDS)) for shard in range(MOST_SHARDS)}) == MOST_SHARDS
