import pytest
import yaml

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.prices.schemas import Rates
from saltgate.gateway.importing.litellm.config import Config, Deployment
from saltgate.gateway.importing.litellm.models import models_of
from saltgate.gateway.importing.report import Differences
from tests.support.litellm import SAMPLES, deployment


def read(path, environment=None, described=()):
    differences = Differences()
    models = models_of(Config.read(path, environment or {}), described, differences)
    return models, str(differences.listed())


@pytest.fixture
def written(tmp_path):
    def written(*deployments, name="config.yaml", **sections):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump({"model_list": list(deployments)} | sections))
        return path

    return written


def test_a_model_group_becomes_a_pool_with_exact_prices():
    models, differences = read(SAMPLES / "config.yaml", {"RENTED_KEY": "secret-of-rented"})
    llama = models["llama"].definition
    assert [(one.name, one.weight, one.priority, one.api_key) for one in llama.upstreams] == [
        ("first", 1000, 0, "secret-of-rented"),
        ("127.0.0.1:9", 333, 0, "secret-of-rented"),
        ("127.0.0.1:7", 1, 1, "secret-of-spare"),
    ]
    assert llama.upstreams[0].model == "meta-llama/Llama-3.3-70B-Instruct"
    assert (llama.aliases, llama.fallbacks) == (["default"], ["gpt-4o", "claude"])
    assert models["llama"].rates == Rates(Amount("0.59"), Amount("1.1"), Amount("0.59"))
    assert [str(one.input) for one in models["llama"].costs.values()] == ["0.59", "0.3", "0"]
    assert [name for name, model in models.items() if model is None] == ["claude", "embeddings", "*"]
    assert "litellm_params.temperature" in differences
    assert "secret-of" not in differences


def test_encoders_come_with_their_kind_and_an_input_price(written):
    own = {"api_key": "k", "api_base": None, "input_cost_per_token": 2e-08}
    config = written(
        deployment("vectors", model="text-embedding-3-small", **own),
        deployment("scores", model="cohere/v3.5", info={"mode": "rerank"}, **own),
        deployment("voice", info={"mode": "audio_speech"}),
        router_settings={"fallbacks": [{"vectors": ["scores"]}]},
    )
    models, differences = read(config)
    members = [models[name].definition.upstreams[0] for name in ("vectors", "scores")]
    assert [(one.url, one.model_kind) for one in members] == [
        ("https://api.openai.com/v1", "embedding"),
        ("https://api.cohere.com/v2", "reranking"),
    ]
    assert (models["vectors"].rates, models["voice"]) == (Rates(Amount("0.02")), None)
    assert (models["vectors"].definition.fallbacks, "Its fallbacks are left out" in differences) == ([], True)


@pytest.mark.parametrize(
    ("model", "api_base", "url", "name"),
    [
        ("gpt-4o", None, "https://api.openai.com/v1", "gpt-4o"),
        ("openrouter/qwen/qwen3-8b", None, "https://openrouter.ai/api/v1", "qwen/qwen3-8b"),
        ("fireworks_ai/x", None, "https://api.fireworks.ai/inference/v1", "accounts/fireworks/models/x"),
        ("ollama_chat/llama3", "http://api:11434/", "http://api:11434/v1", "llama3"),
        ("ollama/llama3", "http://api/v1", "http://api/v1", "llama3"),
        ("azure/eu", "https://a.invalid/openai/deployments/eu", "https://a.invalid/openai/v1", "eu"),
        ("hosted_vllm/x", "http://a.invalid/v1/chat/completions", "http://a.invalid/v1", "x"),
    ],
)
def test_a_provider_gives_the_url(written, model, api_base, url, name):
    models, _ = read(written(deployment(model=model, api_base=api_base, api_key="k")))
    assert [(one.url, one.model) for one in models["m"].definition.upstreams] == [(url, name)]


def test_variables_come_from_the_config_and_the_environment(written):
    groq = deployment(model="groq/x", api_base=None)
    path = written(groq, deployment(api_key="os.environ/B"), environment_variables={"B": "os.environ/A"})
    models, differences = read(path, {"A": "a"})
    assert models == {"m": None}
    assert "GROQ_API_KEY is not set" in differences
    models, _ = read(path, {"A": "a", "GROQ_API_KEY": "g"})
    assert [one.api_key for one in models["m"].definition.upstreams] == ["g", "a"]


def test_includes_add_to_the_list_and_may_lead_in_a_circle(written):
    written(deployment("c"), name="more/c.yaml", include=["../config.yaml"])
    written(deployment("b"), name="more/b.yaml", include=["c.yaml"])
    assert list(read(written(deployment("a"), include=["more/b.yaml"]))[0]) == ["a", "b", "c"]


def test_litellms_own_prices_and_its_margin_make_the_price(written):
    def described(name, prompt, output):
        prices = {"input_cost_per_token": prompt, "output_cost_per_token": output}
        return Deployment(name, {"model": f"openai/{name}"}, prices)

    settings = {"cost_margin_config": {"global": 0.5, "openai": {"percentage": 0.1}}}
    path = written(deployment("a"), deployment("unknown"), litellm_settings=settings)
    known = [described("a", 2.9999999999999997e-06, 1e-05), described("unknown", 0, 0), described("db", 1, 1)]
    models, differences = read(path, described=known)
    assert models["a"].rates == Rates(Amount("3.3"), Amount(11), Amount("3.3"))
    assert models["a"].costs["127.0.0.1:9"].input == Amount(3)
    assert (models["unknown"].rates, models["db"]) == (None, None)
    assert "only in LiteLLM's database" in differences


def test_a_teams_own_deployment_is_given_to_nobody(written):
    assert read(written(deployment(info={"team_id": "t"})))[0] == {"m": None}


_DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (_DOUBLING, "with its aliases written out"),
        ("model_list: &a [*a]", "an alias contains itself"),
        ("[" * 2000, "nested too deeply"),
        ("#" * 2**21 + "\n", "larger than 2 MiB"),
        ("a: 1\napi_key: secret-of: x", "line 2: this is not valid YAML"),
        ("api_key: *secret-of", "line 1: this is not valid YAML"),
        ("api_key: !!python/name:os.getcwd", "this is not valid YAML"),
        ("api_key: !!int secret-of", "a value that YAML does not allow"),
        ("include: [missing.yaml]", "missing.yaml: No such file"),
        ("model_list: [{model_name: m}]", r"model_list\[0\]: .* `litellm_params`"),
        ("a:\n\tb: 1", r"line 2: .* found character '\\t'"),
        ("keys: []", "is not a LiteLLM config"),
        (yaml.dump({"model_list": [deployment(weight=-1)]}), "model m: litellm_params: weight"),
        (yaml.dump({"model_list": [deployment(api_base="http://a:secret-of@b")]}), "model m: .* has a user"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_refused_without_quoting_it(tmp_path, text, error):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InvalidInputError, match=error) as raised:
        read(tmp_path / "config.yaml")
    assert "secret-of" not in str(raised.value)
