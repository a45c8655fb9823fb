"""A pool of an engine that takes only text, and an upstream that takes images."""

import pytest

from harness.programs import wait_for
from tests.gateway.images.conftest import SERVERS
from tests.support.dialects import Ask, Messages, Picture, Text
from tests.support.image_files import data_url, image_file
from tests.support.server import MODEL, serve_tiny
from tests.support.upstream import listing, running_upstream

RED = image_file()
IMAGE_TOKENS = 1100


@pytest.fixture(scope="module")
def pool(tmp_path_factory, tiny_model):
    with running_upstream() as mock:
        mock.probe_script = mock.script = SERVERS["llama.cpp"]
        mock.models = listing("llamacpp", max_model_len=32_000)
        overflow = "--upstream", f"{MODEL}={mock.url}"
        with serve_tiny(tmp_path_factory.mktemp("pool"), tiny_model, *overflow) as server:
            wait_for(lambda: server.logged("upstream probed"))
            yield server


def test_the_upstream_is_shown_the_image_and_leased_text_is_still_a_read(pool, monkeypatch):
    messages, preamble = Messages(pool.new_tenant(), monkeypatch), Text("Be brief. " * 10, "5m")
    first = messages.ask(Ask([("user", [preamble, Text("Hi")])]), stream=False)
    second = messages.ask(Ask([("user", [preamble, Picture(RED)])]), stream=False)
    assert (second.read, second.written) == (first.written, 0)
    assert first.written >= 96
    assert second.read + second.uncached > IMAGE_TOKENS


def test_the_upstream_counts_the_image(pool):
    question = {"role": "user", "content": [{"type": "input_image", "image_url": data_url(RED)}]}
    counted = pool.new_tenant().sdk.responses.input_tokens.count(model=MODEL, input=[question])
    assert counted.input_tokens == pytest.approx(IMAGE_TOKENS, abs=50)
