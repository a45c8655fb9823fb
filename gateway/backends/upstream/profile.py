"""What is known of the server behind an upstream. Whatever is not known has its safe value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from saltgate.billing.models.upstreams import Isolation, UpstreamConfig
from saltgate.engine.text.chat import Json
from saltgate.engine.text.turns import TemplateConstraints
from saltgate.gateway.backends.upstream.kinds import CacheBehaviour, ServerKind

ADDITIONS: dict[str, Json] = {
    "stream_options": {"stream_options": {"include_usage": True}},
    "continuous_usage_stats": {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    "cache_salt": {"cache_salt": "probe"},
    "chat_template_kwargs": {"chat_template_kwargs": {"enable_thinking": False}},
}
"""What Saltgate adds to a request by itself if the server takes it, each with an example."""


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
    took_an_image: bool | None = None
    image_tokens: int | None = None  # that it counted for a small one

    @classmethod
    def assumed(cls, config: UpstreamConfig, kind: ServerKind) -> Self:
        """What is safe to go by until a probe has ended. Only the operator's word for salts is believed."""
        cache = "unknown" if kind.cache == "salted" and not config.kind else kind.cache
        doubted = {"continuous_usage_stats", "chat_template_kwargs"} if kind.name == "other" else set()
        if doubted and config.cache_isolation != "salt":
            doubted.add("cache_salt")
        return cls(config, kind, cache, frozenset(doubted), limit_field=kind.limit_field)

    @cached_property
    def lacks(self) -> frozenset[str]:
        return self.kind.lacks | self.refuses

    @cached_property
    def isolation(self) -> Isolation:
        wanted = self.config.cache_isolation or ("salt" if self.cache == "salted" else "tag")
        return "tag" if wanted == "salt" and "cache_salt" in self.lacks else wanted

    @property
    def takes_images(self) -> bool | None:
        return self.took_an_image if self.config.takes_images is None else self.config.takes_images

    @property
    def is_strict(self) -> bool:
        """Whether it refuses fields that it does not know."""
        return "cache_salt" in self.refuses

    def own_fields(self, salt: str) -> Json:
        """The fields that ask for usage and keep a salt's cache apart, as far as it takes them."""
        return self._usage_fields if "cache_salt" in self.lacks else self._usage_fields | {"cache_salt": salt}

    @cached_property
    def _usage_fields(self) -> Json:
        if "stream_options" in self.lacks:
            return self.kind.usage_fields
        name = "stream_options" if "continuous_usage_stats" in self.lacks else "continuous_usage_stats"
        return self.kind.usage_fields | ADDITIONS[name]

    @cached_property
    def passed_fields(self) -> tuple[str, ...]:
        return self.kind.passed_fields if self.config.pass_fields is None else self.config.pass_fields

    @property
    def description(self) -> str:
        name = "a server of no known kind" if self.kind.name == "other" else self.kind.name
        ways = {"salt": "by cache_salt", "tag": "by a tag in each conversation", "none": "in no way"}
        return f"{name}, on which tenants' caches are kept apart {ways[self.isolation]}"
