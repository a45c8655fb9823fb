"""From a model's definition to what it takes to open each member, and to that member's place in the pool."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.models.api_keys import with_stored_key
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.upstreams import ENGINE, UpstreamConfig
from saltgate.engine.checkpoints.checkpoint import Checkpoint
from saltgate.engine.plans import tokenizer_of
from saltgate.engine.pooling.tokenizer import InputTokenizer
from saltgate.engine.text.tokenizer import Tokenizer
from saltgate.gateway.backends.interface import Backend
from saltgate.gateway.backends.link import EngineLink
from saltgate.gateway.backends.opening import backend_over
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.models.connections import MemberSource
from saltgate.gateway.models.engines import EngineState, RunningEngine
from saltgate.gateway.models.member import Policy

_BEFORE_ALL = -1
_WITHOUT_POLICY = {
    "weight": 1,
    "priority": 0,
    "max_requests": None,
    "first_token_timeout_ms": None,
    "draining": False,
}

# A pool's members share one.
_tokenizers: WeakValueDictionary[Path, Tokenizer | InputTokenizer] = WeakValueDictionary()


@dataclass(frozen=True)
class MemberSources:
    """`fixed_engines` are the backends of the engines in the server's settings, by their models' names."""

    config: GatewayConfig
    fixed_engines: Mapping[str, Backend]

    def of(
        self, model: ModelDefinition, api_keys: Mapping[str, str], engine: EngineState
    ) -> Iterator[tuple[MemberSource, Policy]]:
        """Those that can be opened now, which an engine that is loading cannot."""
        if backend := self.fixed_engines.get(model.name):
            yield MemberSource(ENGINE, model.name, lambda: backend), self._engine_policy(model, None)
        elif model.source and (running := engine.running):
            source = MemberSource(
                ENGINE, running.socket_path, partial(open_engine, running), True, running.in_use
            )
            yield source, self._engine_policy(model, engine.max_num_seqs)
        for upstream in model.upstreams:
            own, token = replace(upstream, **_WITHOUT_POLICY), api_keys.get(upstream.name)
            opening = partial(_open_upstream, model.name, own, token, self.config.cipher)
            yield MemberSource(own.name, (model.name, own, token), opening), self._upstream_policy(upstream)

    def _engine_policy(self, model: ModelDefinition, max_num_seqs: int | None) -> Policy:
        own = model.engine
        priority = _BEFORE_ALL if own.priority is None else own.priority
        return Policy(own.weight, priority, self._own_share(own.max_requests or max_num_seqs), own.draining)

    def _upstream_policy(self, own: UpstreamConfig) -> Policy:
        patience = (own.first_token_timeout_ms or math.inf) / 1000
        return Policy(
            own.weight, own.priority, self._own_share(own.max_requests), own.draining, own.tiers, patience
        )

    def _own_share(self, requests: int | None) -> float:
        return requests / self.config.workers if requests else math.inf


def open_engine(engine: RunningEngine, tokenizer: Tokenizer | InputTokenizer | None = None) -> Backend:
    """It reads the `tokenizer`, unless that is given."""
    link = EngineLink(partial(asyncio.open_unix_connection, engine.socket_path), engine.info)
    return backend_over(link, tokenizer or tokenizer_of(Checkpoint(Path(engine.folder))))


def open_tokenizer(upstream: UpstreamConfig) -> Tokenizer | InputTokenizer | None:
    if not upstream.tokenizer:
        return None
    checkpoint = Checkpoint.locate(upstream.tokenizer, weights=False)
    return _tokenizers.get(checkpoint.folder) or _tokenizers.setdefault(
        checkpoint.folder, tokenizer_of(checkpoint)
    )


def _open_upstream(model: str, upstream: UpstreamConfig, token: str | None, cipher: Cipher) -> Backend:
    from saltgate.gateway.backends.upstream.backend import UpstreamBackend  # aiohttp takes memory

    return UpstreamBackend(model, with_stored_key(upstream, token, cipher), open_tokenizer(upstream))
