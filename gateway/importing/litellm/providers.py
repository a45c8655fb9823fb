"""The providers that LiteLLM names before a model's slash, where they have OpenAI's API."""

import re
from typing import NamedTuple

from saltgate.billing.models.upstreams import KindName
from saltgate.billing.prices.offers import ModelKind


class Provider(NamedTuple):
    """`url` and the variables that begin with one of `prefixes` apply where a deployment gives none.

    `path` leads from its `api_base` to its OpenAI API. LiteLLM calls one that `has_own_api` through that.
    """

    url: str | None
    prefixes: tuple[str, ...]
    kind: KindName | None = None
    path: str = ""
    has_own_api: bool = False

    @property
    def key_variables(self) -> list[str]:
        return [f"{prefix}_API_KEY" for prefix in self.prefixes]

    @property
    def url_variables(self) -> list[str]:
        return [f"{prefix}_{end}" for prefix in self.prefixes for end in ("BASE_URL", "API_BASE")]

    def base_url(self, api_base: str) -> str:
        base = re.sub("/(chat/completions|embeddings|rerank)$", "", api_base.strip().rstrip("/"))
        if self.path and (
            found := re.search(r"/(openai|compatibility|v1|v1beta|v2|api)(/|$)", base.partition("//")[2])
        ):
            base = base[: len(base) - len(found.string) + found.start()]
        return base + self.path


_OPENAI = Provider("https://api.openai.com/v1", ("OPENAI",))
_OLLAMA = Provider("http://localhost:11434", ("OLLAMA",), "ollama", "/v1")
_GEMINI = "https://generativelanguage.googleapis.com"

PROVIDERS = {
    "openai": _OPENAI,
    "custom_openai": _OPENAI,
    "text-completion-openai": _OPENAI,
    "openai_like": Provider(None, ("OPENAI_LIKE",)),
    "litellm_proxy": Provider(None, ("LITELLM_PROXY",)),
    "hosted_vllm": Provider(None, ("HOSTED_VLLM",)),
    "lm_studio": Provider(None, ("LM_STUDIO",)),
    "llamafile": Provider("http://127.0.0.1:8080/v1", ("LLAMAFILE",)),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "azure": Provider(None, ("AZURE", "AZURE_OPENAI"), "openai", "/openai/v1", has_own_api=True),
    "anthropic": Provider("https://api.anthropic.com", ("ANTHROPIC",), path="/v1", has_own_api=True),
    "gemini": Provider(_GEMINI, ("GEMINI", "GOOGLE"), path="/v1beta/openai", has_own_api=True),
    "openrouter": Provider("https://openrouter.ai/api/v1", ("OPENROUTER", "OR"), "openrouter"),
    "baseten": Provider("https://inference.baseten.co/v1", ("BASETEN",)),
    "cerebras": Provider("https://api.cerebras.ai/v1", ("CEREBRAS",)),
    "dashscope": Provider("https://dashscope.aliyuncs.com/compatible-mode/v1", ("DASHSCOPE",)),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", ("DEEPINFRA",)),
    "deepseek": Provider("https://api.deepseek.com/beta", ("DEEPSEEK",)),
    "featherless_ai": Provider("https://api.featherless.ai/v1", ("FEATHERLESS_AI", "FEATHERLESS")),
    "fireworks_ai": Provider(
        "https://api.fireworks.ai/inference/v1", ("FIREWORKS", "FIREWORKS_AI", "FIREWORKSAI")
    ),
    "groq": Provider("https://api.groq.com/openai/v1", ("GROQ",)),
    "hyperbolic": Provider("https://api.hyperbolic.xyz/v1", ("HYPERBOLIC",)),
    "lambda_ai": Provider("https://api.lambda.ai/v1", ("LAMBDA",)),
    "mistral": Provider("https://api.mistral.ai/v1", ("MISTRAL",)),
    "moonshot": Provider("https://api.moonshot.ai/v1", ("MOONSHOT",)),
    "nebius": Provider("https://api.studio.nebius.ai/v1", ("NEBIUS",)),
    "novita": Provider("https://api.novita.ai/v3/openai", ("NOVITA",)),
    "nvidia_nim": Provider("https://integrate.api.nvidia.com/v1", ("NVIDIA_NIM",)),
    "parasail": Provider("https://api.parasail.io/v1", ("PARASAIL",)),
    "sambanova": Provider("https://api.sambanova.ai/v1", ("SAMBANOVA",)),
    "together_ai": Provider("https://api.together.ai/v1", ("TOGETHER", "TOGETHER_AI", "TOGETHERAI")),
    "xai": Provider("https://api.x.ai/v1", ("XAI",)),
}

_JINA = Provider("https://api.jina.ai/v1", ("JINA_AI",))
_INFINITY = Provider(None, ("INFINITY",))
_COHERE = "https://api.cohere.com"
_FOR_ENCODERS: dict[tuple[str, ModelKind | None], Provider] = {
    ("cohere", "embedding"): Provider(_COHERE, ("COHERE", "CO"), path="/compatibility/v1", has_own_api=True),
    ("cohere", "reranking"): Provider(_COHERE, ("COHERE", "CO"), path="/v2"),
    ("jina_ai", "embedding"): _JINA,
    ("jina_ai", "reranking"): _JINA,
    ("infinity", "embedding"): _INFINITY,
    ("infinity", "reranking"): _INFINITY,
}

_WITHOUT_PREFIX = {
    "openai": re.compile(r"(ft:)?(gpt-|chatgpt-|o\d|text-embedding-(ada|3))"),
    "anthropic": re.compile("claude-"),
}


def provider_for(name: str, kind: ModelKind | None) -> Provider | None:
    return _FOR_ENCODERS.get((name, kind)) or PROVIDERS.get(name)


def split_model(model: str, provider: str | None) -> tuple[str | None, str]:
    """The provider's name, if it can be told, and its own name for the model."""
    if provider is None and "/" in model:
        provider = model.partition("/")[0]
    provider = provider or next((name for name, start in _WITHOUT_PREFIX.items() if start.match(model)), None)
    own = model.removeprefix(f"{provider}/")
    if provider == "fireworks_ai" and "/" not in own:
        own = f"accounts/fireworks/models/{own}"
    return provider, own
