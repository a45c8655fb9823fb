"""What is known of the server behind an upstream. Whatever is not known has its safe value."""

from dataclasses import dataclass
from functools import cached_property

from saltgate.engine.text.turns import TemplateConstraints
from saltgate.gateway.backends.upstream.config import Isolation, UpstreamConfig
from saltgate.gateway.backends.upstream.kinds import CacheBehaviour, ServerKind


@dataclass(frozen=True)
class ServerProfile:
    """A kind of server, and what a probe found of this one.

    It `refuses` some fields that its kind may take, and its chat template may have `constraints`.
    A `cache` that is "unknown" after the server `is_probed` showed neither in its usage nor in its times.
    """

    config: UpstreamConfig
    kind: ServerKind
    cache: CacheBehaviour
    refuses: frozenset[str] = frozenset()
    constraints: TemplateConstraints | None = None
    limit_field: str = "max_tokens"  # of a chat
    slots: int = 1
    is_probed: bool = False

    @cached_property
    def lacks(self) -> frozenset[str]:
        return self.kind.lacks | self.refuses

    @cached_property
    def isolation(self) -> Isolation:
        return self.config.cache_isolation or ("salt" if self.cache == "salted" else "tag")

    @cached_property
    def passed_fields(self) -> tuple[str, ...]:
        return self.kind.passed_fields if self.config.pass_fields is None else self.config.pass_fields

    @property
    def description(self) -> str:
        name = "a server of no known kind" if self.kind.name == "other" else self.kind.name
        ways = {"salt": "by cache_salt", "tag": "by a tag in each conversation", "none": "in no way"}
        return f"{name}, on which tenants' caches are kept apart {ways[self.isolation]}"
