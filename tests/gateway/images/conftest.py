"""One gateway, with a tiny model that takes images, and mocks of servers that count them or take none."""

from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil

import pytest

from harness.programs import wait_for, write_certificate
from tests.support.dialects import DIALECTS
from tests.support.image_files import opened
from tests.support.server import MODEL, serve_tiny
from tests.support.upstream import Whole, listing, running_upstream


def by_patches(width, height):
    return 2 + min(max(ceil(width / 28) * ceil(height / 28), 4), 16_384)


def as_gpt_4o_mini(width, height):
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    return 2833 + 5667 * ceil(width * scale / 512) * ceil(height * scale / 512)


@dataclass
class SeeingServer:
    """A script for a server that has a token for each character, and takes images only from the user."""

    owner: str
    tokens: object = by_patches
    most_images: int = 1000
    refusal: tuple = 400, "Too many images may not be provided in one prompt."
    table: str = ""

    def __call__(self, call):
        tokens, images = 0, []
        for message in call.body.get("messages", ()):
            content = message["content"]
            for part in [{"text": content}] if isinstance(content, str) else content:
                tokens += len(part.get("text", ""))
                if "image_url" in part:
                    assert message["role"] == "user"
                    images.append(opened(part["image_url"]["url"]))
        if len(images) > self.most_images:
            return Whole(self.refusal[0], {"error": {"message": self.refusal[1]}})
        tokens += sum(self.tokens(*image.size) for image in images)
        usage = {"prompt_tokens": tokens, "completion_tokens": 1}
        return [call.piece("a", "stop"), {"choices": [], "usage": usage}]


NO_PROJECTOR = 500, "image input is not supported - hint: you may need to provide the mmproj"
SERVERS = {
    "vllm": SeeingServer("vllm", table='cache_isolation = "salt"'),
    "llama.cpp": SeeingServer("llamacpp", lambda *_: 1100),
    "openai": SeeingServer("openai", as_gpt_4o_mini, table='kind = "openai"'),
    "one image": SeeingServer("vllm", most_images=1, table='cache_isolation = "salt"'),
    "tokenized": SeeingServer("llamacpp", lambda *_: 1100, table='tokenizer = "{model}"'),
    "text": SeeingServer("llamacpp", most_images=0, refusal=NO_PROJECTOR),
    "mistaken": SeeingServer("llamacpp", most_images=0, refusal=NO_PROJECTOR, table="takes_images = true"),
}


@pytest.fixture(scope="session")
def _seeing(tmp_path_factory):
    from harness.images import write_idefics3

    folder, model = tmp_path_factory.mktemp("images"), write_idefics3(tmp_path_factory.mktemp("idefics3"))
    with ExitStack() as stack:
        mocks = {name: stack.enter_context(running_upstream()) for name in SERVERS}
        for name, mock in mocks.items():
            mock.probe_script = SERVERS[name]
            mock.models = listing(SERVERS[name].owner, max_model_len=32_000)
        tables = (
            f'[upstreams."{name}"]\nurl = "{mock.url}"\nmodel = "remote/name"\n{SERVERS[name].table}\n'
            for name, mock in mocks.items()
        )
        (folder / "saltgate.toml").write_text("".join(tables).replace("{model}", str(model)))
        server = stack.enter_context(serve_tiny(folder, model, tls=write_certificate(folder)))
        wait_for(lambda: len(server.logged("upstream probed")) == len(mocks))
        yield server, mocks
        assert "Traceback" not in server.output


@pytest.fixture
def servers(_seeing):
    for name, mock in _seeing[1].items():
        mock.script, mock.calls = SERVERS[name], []
    return _seeing[1]


@pytest.fixture
def front(_seeing, servers):
    return _seeing[0]


@pytest.fixture
def customer(front):
    return front.new_tenant(models=[MODEL, *SERVERS])


@pytest.fixture(params=DIALECTS)
def dialect(request, customer, monkeypatch):
    return request.param(customer, monkeypatch)
