"""Images in leases and on the bill, with a real engine."""

import base64

import pytest

from harness.images import TILE_TOKENS, file_of, shapes, write_idefics3
from saltgate.billing.caching.prefixes import block_hashes_of
from saltgate.engine.vision.processor import Tile
from saltgate.engine.vision.tiles import PromptTile, identities_by_block
from saltgate.gateway.backends.routing.prefix_keys import prefix_keys
from tests.support.server import MODEL, serve_tiny

ONE, OTHER = (file_of(shapes(80, 80, seed)) for seed in (1, 2))
BEFORE_THE_QUESTION = 7 + 5 * (2 + TILE_TOKENS) + 4  # the role, five tiles with their tags, and line breaks


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_idefics3(tmp_path_factory.mktemp("idefics3"))
    with serve_tiny(tmp_path_factory.mktemp("data"), model, "--kv-cache-tokens", 8192) as server:
        yield server


def ask(tenant, image, text, **fields):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    marked = {"type": "image", "source": source, "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [marked, {"type": "text", "text": text}]}]
    return tenant.post("/messages", json={"model": MODEL, "messages": messages, "max_tokens": 4} | fields)


def bill(response):
    usage = response.raise_for_status().json()["usage"]
    return usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"], usage["input_tokens"]


def test_a_second_question_about_a_leased_image_is_a_read_and_only_for_its_tenant(server):
    tenant, other = server.new_tenant(), server.new_tenant()
    leased = BEFORE_THE_QUESTION // 16 * 16
    rest = BEFORE_THE_QUESTION - leased + len("What?" + "assistant:") + 2
    assert bill(ask(tenant, ONE, "What?")) == (leased, 0, rest)
    assert bill(ask(tenant, ONE, "Whom?")) == (0, leased, rest)
    assert bill(ask(tenant, OTHER, "What?")) == (leased, 0, rest)
    assert bill(ask(other, ONE, "What?")) == (leased, 0, rest)
    reused = [one["cache"]["reused_tokens"] for one in (*reversed(tenant.records()), *other.records())]
    assert reused == [0, leased, 0, 0]


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_breaks_after_its_header_is_a_400_that_costs_nothing(server, stream):
    tenant = server.new_tenant(credit="1")
    for _ in range(2):  # the first leaves no lease for the second to wait for
        response = ask(tenant, ONE[: len(ONE) // 2], "What?", stream=stream)
        assert response.status_code == 400
        assert "messages[0].content[0]" in response.json()["error"]["message"]
    assert {one["cost"] for one in tenant.records()} <= {"0"}
    assert tenant.balance() == "1"
    assert ask(tenant, ONE, "What?").status_code == 200


@pytest.mark.parametrize("start", [16, 31])
def test_leases_and_routing_tell_images_apart_from_their_first_token_on(start):
    tokens, offsets = [7] * 64, [16, 32, 48]
    digests = [bytes(32), bytes(31) + b"\1"]
    prompts = [[], *([PromptTile(start, Tile(8, 8, 4, 4), digest)] for digest in digests)]
    keys = [prefix_keys(tokens, b"", offsets, tiles) for tiles in prompts]
    assert [len({one[offset] for one in keys}) for offset in offsets] == [1, 3, 3]
    assert prefix_keys(tokens, b"", [48], prompts[1])[48] == keys[1][48]
    hashes = [block_hashes_of(tokens, b"", "m", 16, identities_by_block(tiles, 16)) for tiles in prompts]
    assert [len({one[12 * block :][:12] for one in hashes}) for block in (1, 2, 3)] == [1, 3, 3]
