import redis


def test_the_throw_away_redis_is_empty_and_keeps_nothing_on_disk(redis_url):
    with redis.Redis.from_url(redis_url, decode_responses=True) as client:
        assert client.dbsize() == 0
        assert client.config_get("save", "bind") == {"save": "", "bind": "127.0.0.1"}
