"""A lease is kept: through pressure, restarts and losses, with a real engine."""

import random
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from harness.checkpoints import SMOL_135M, write_checkpoint
from harness.programs import wait_for
from saltgate.billing.prices.tokens import Tokens
from saltgate.engine.config import EngineConfig, TierConfig
from saltgate.gateway.cache_folders import CacheFolders
from saltgate.gateway.models.engines import RunningEngine
from saltgate.gateway.models.sources import open_engine
from saltgate.gateway.server.models import new_supervisor
from tests.support.backends import begin
from tests.support.server import MODEL, Tenant, serve_tiny

POOL = 512
LOST = ("saltgate_cache_lost_tokens_total", MODEL)
SETTINGS = ("--kv-cache-tokens", POOL, "--ram-cache-tokens", 0)


def ask(tenant, text):
    """Its words with their exact logprobs, and what was read, written and really reused."""
    system = {"role": "system", "content": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    messages = [system, {"role": "user", "content": "Go on."}]
    reply = tenant.chat(messages=messages, max_tokens=12, temperature=0, logprobs=True).json()
    billed = reply["usage"]["prompt_tokens_details"]
    return reply["choices"], (
        billed["cached_tokens"],
        billed["cache_write_tokens"],
        reply["saltgate"]["cache"]["reused_tokens"],
    )


def flood(server, times):
    others, chance = [server.new_tenant() for _ in range(2)], random.Random(0)
    for index in range(times * 2):
        prompt = chance.choices(range(256), k=POOL // 2)
        assert others[index % 2].complete(prompt=prompt, max_tokens=1).status_code == 200


def test_a_lease_outlives_a_flood_a_restart_and_its_own_bytes(
    tmp_path, tiny_model, new_database_url, request
):
    settings, text = [*SETTINGS, "--database-url", url := new_database_url()], "Salt and water. " * 20
    if url.startswith("postgresql"):
        settings += ["--redis-url", request.getfixturevalue("redis_url")]
    with serve_tiny(tmp_path, tiny_model, *settings) as first:
        tenant = first.new_tenant()
        words, counts = ask(tenant, text)
        assert counts == (0, 320, 0)
        flood(first, 10)
        assert ask(first.new_tenant(), text) == (words, (0, 320, 0))
        assert ask(tenant, text) == (words, (320, 0, 320))
        first.child("saltgate.engine.process").kill()
        wait_for(lambda: first.logged("engine died, restarting") and first.is_ready())
        assert ask(tenant, text) == (words, (320, 0, 320))
        assert first.metrics()[LOST] == 0
        late_words, _ = ask(tenant, text.upper())  # just before it stops

    with serve_tiny(tmp_path, tiny_model, *settings, admin_key=first.admin_key) as second:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, second)
        assert ask(tenant, text) == (words, (320, 0, 320))
        assert (ask(tenant, text.upper()), second.metrics()[LOST]) == ((late_words, (320, 0, 320)), 0)
        flood(second, 1)
        shutil.rmtree(tmp_path / "data/cache")
        assert (ask(tenant, text), second.metrics()[LOST]) == ((words, (320, 0, 0)), 320)
        flood(second, 1)
        assert (ask(tenant, text), second.metrics()[LOST]) == ((words, (320, 0, 320)), 320)


def test_new_weights_under_the_same_name_are_still_read_and_never_reused(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    with serve_tiny(tmp_path, model, *SETTINGS) as first:
        ask(tenant := first.new_tenant(), "a" * 320)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with serve_tiny(tmp_path, model, *SETTINGS, admin_key=first.admin_key) as second:
        counts = ask(Tenant(tenant.id, tenant.key_id, tenant.secret, second), "a" * 320)[1]
        assert (counts, second.metrics()[LOST]) == ((320, 0, 0), 320)


def test_a_model_with_running_state_resumes_from_its_leased_snapshots_after_a_restart(tmp_path):
    model, text = write_checkpoint(tmp_path / "model", family="qwen3_5_text"), "Salt and water. " * 20
    settings = *SETTINGS, "--dtype", "bfloat16"  # gates in float32 would round differently by the batch
    with serve_tiny(tmp_path, model, *settings) as first:
        words, counts = ask(tenant := first.new_tenant(), text)
        assert counts == (0, 320, 0)

    with serve_tiny(tmp_path, model, *settings, admin_key=first.admin_key) as second:
        tenant = Tenant(tenant.id, tenant.key_id, tenant.secret, second)
        assert ask(tenant, text) == (words, (320, 0, 320))
        assert ask(tenant, text[:160])[1][:2] == (0, 160)  # its blocks are leased, but no snapshot
        flood(second, 2)
        assert ask(tenant, text[:160] + "Sand and stone. " * 5)[1] == (160, 80, 160)
        assert (ask(tenant, text), second.metrics()[LOST]) == ((words, (320, 0, 320)), 0)


@pytest.mark.real_model
def test_a_real_model_says_the_same_from_disk(tmp_path):
    with serve_tiny(tmp_path, SMOL_135M, *SETTINGS) as server:
        tenant, text = server.new_tenant(), "Salt is mined, or won from the sea. " * 20
        words, (_, written, _) = ask(tenant, text)
        flood(server, 1)
        assert (ask(tenant, text), written) == ((words, (written, 0, written)), 192)


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    config = EngineConfig(model=str(tiny_model), threads=1, tiers=TierConfig(disk_tokens=10_000))
    with ExitStack() as stack:
        caches = CacheFolders(folder)
        supervisor, model = new_supervisor(stack, "m", config, folder / "socket", caches)
        yield RunningEngine(model, str(folder / "socket"), stack.enter_context(supervisor))


async def test_one_tick_after_expiry_it_is_a_write_again(new_cluster, engine):
    cluster = await new_cluster(lambda: {"m": open_engine(engine)})
    cluster.books.now = datetime.now(UTC)
    await cluster.books.price(min_cache_tokens=16)
    caller = await cluster.caller()

    async def after(**span):
        cluster.books.advance(**span)
        settled = (await (await begin(cluster.workers[-1], caller, "a" * 57, [(57, "5m")])).collect())[1]
        return (
            settled.record.tokens,
            settled.record.cache.reused_tokens,
            settled.record.cache.miss and settled.record.cache.miss.reason,
        )

    written, read = Tokens(12, 0, {"5m": 64}, 2), Tokens(12, 64, {}, 2)
    assert await after(seconds=0) == (written, 0, "not_cached")
    assert await after(minutes=5, milliseconds=-1) == (read, 64, None)
    await cluster.restart()
    assert await after(minutes=5, milliseconds=-1) == (read, 64, None)
    assert await after(minutes=5) == (written, 64, "expired")


def test_two_servers_on_one_data_folder_do_not_share_an_engines_files(tmp_path):
    with ExitStack() as stack:
        first, second = (CacheFolders(tmp_path).claim(stack, "m") for _ in range(2))
    with ExitStack() as stack:
        assert CacheFolders(tmp_path).claim(stack, "m") == first != second
