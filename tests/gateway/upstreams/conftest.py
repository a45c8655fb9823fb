"""One gateway in front of mocks of several servers, each of which a probe has to tell from the others."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

import pytest

from harness.programs import wait_for
from saltgate.engine.text.positions import common_length
from tests.support.server import Server
from tests.support.upstream import Whole, listing, running_upstream

OPENAI_FIELDS = {
    "model",
    "messages",
    "stream",
    "stream_options",
    "max_completion_tokens",
    "tools",
    "tool_choice",
}


@dataclass
class CachingServer:
    """A script for a server with a token for each character, and a cache of prefixes."""

    owner: str = "somebody"
    honours_salts: bool = True
    reports_hits: bool = True
    takes: set | None = None
    refuses: tuple = ()
    alternates: bool = False
    table: str = ""
    salts_only_chats: bool = False
    replicas: int = 1
    _prompts: list = field(default_factory=list)

    def __call__(self, call):
        body = call.body
        if problem := self._problem(body):
            return Whole(400, {"error": {"message": problem}})
        text = json.dumps([body.get("tools"), body.get("messages") or body["prompt"]])
        honours = self.honours_salts and not (self.salts_only_chats and "prompt" in body)
        salt = body.get("cache_salt") if honours else None, len(self._prompts) % self.replicas
        earlier = [one for its_salt, one in self._prompts if its_salt == salt]
        cached = max((common_length(text, one) for one in earlier), default=0)
        self._prompts.append((salt, text))
        if not self.reports_hits and cached < len(text) - 1000:
            time.sleep(0.2)
        usage = {"prompt_tokens": len(text), "completion_tokens": 1}
        details = {"prompt_tokens_details": {"cached_tokens": cached}} if self.reports_hits else {}
        ends = [call.piece("a", "stop", index) for index in range(body.get("n", 1))]
        return [*ends, {"choices": [], "usage": usage | details}]

    def _problem(self, body):
        unknown = (body.keys() | body.get("stream_options", {}).keys()) - {"include_usage"}
        if names := (unknown - self.takes if self.takes else unknown & set(self.refuses)):
            return f"Unrecognized request argument supplied: {min(names)}"
        if self.takes and body["max_completion_tokens"] == 1:
            return "Could not finish the message because max_tokens was reached"
        if self.takes and not isinstance(body.get("tool_choice", ""), str):
            return "tool_choice must be a string"
        roles = [one["role"] for one in body.get("messages", ())]
        if self.alternates and ("system" in roles[1:] or any(one == other for one, other in pairwise(roles))):
            return "Conversation roles must alternate"
        return None


SERVERS = {
    "vllm": CachingServer("vllm"),
    "old vllm": CachingServer("vllm", honours_salts=False),
    "older vllm": CachingServer("vllm", salts_only_chats=True),
    "balanced": CachingServer("sglang", honours_salts=False, replicas=4),
    "mistaken": CachingServer("llamacpp", honours_salts=False, table='cache_isolation = "salt"'),
    "mistral": CachingServer("vllm", refuses=("chat_template_kwargs",), alternates=True),
    "sglang": CachingServer("sglang"),
    "llama.cpp": CachingServer("llamacpp", honours_salts=False),
    "ollama": CachingServer("library", honours_salts=False, table="max_model_len = 1000"),
    "salted": CachingServer(),
    "shared": CachingServer(honours_salts=False),
    "silent": CachingServer(honours_salts=False, reports_hits=False),
    "strict": CachingServer(honours_salts=False, takes=OPENAI_FIELDS | {"parallel_tool_calls"}),
    "told": CachingServer(table='kind = "vllm"\npass_fields = ["top_a", "vllm_xargs"]'),
    "trusted": CachingServer(honours_salts=False, table='cache_isolation = "none"'),
}


@pytest.fixture(scope="session")
def _mocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    with ExitStack() as stack:
        mocks = {name: stack.enter_context(running_upstream()) for name in SERVERS}
        for name, mock in mocks.items():
            mock.probe_script = SERVERS[name]
            mock.models = listing(SERVERS[name].owner, max_model_len=32_000)
        tables = (
            f'[upstreams."{name}"]\nurl = "{mock.url}"\nmodel = "remote/name"\n{SERVERS[name].table}\n'
            for name, mock in mocks.items()
        )
        (folder / "saltgate.toml").write_text("".join(tables))
        server = stack.enter_context(Server(folder))
        wait_for(lambda: len(server.logged("upstream probed")) == len(mocks))
        yield server, mocks
        assert "Traceback" not in server.output


@pytest.fixture
def servers(_mocks):
    for name, mock in _mocks[1].items():
        mock.script, mock.calls, mock.drops_kept_connections = SERVERS[name], [], False
    return _mocks[1]


@pytest.fixture
def front(_mocks, servers):
    """The gateway."""
    return _mocks[0]


@pytest.fixture
def new_customer(front):
    return lambda model: front.new_tenant(models=[model])
