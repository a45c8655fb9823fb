"""What the commands make of `[models."name"]`. No server starts here."""

import tomllib
from itertools import count
from types import SimpleNamespace

import pytest

from saltgate.engine import evaluation
from saltgate.engine.errors import ModelError
from saltgate.gateway.bench.tuning import Trial
from saltgate.gateway.cli import tune
from saltgate.gateway.config import DEFAULT_MODEL
from saltgate.gateway.server import serve as server_module

TWO = """
threads = 1
max_num_seqs = 1

[models."llama-3.2"]  # ours
model = "org/llama"
aliases = ["fast", "gpt-4o"]
max-num-seqs = 2
block_size = 32
disk_cache_tokens = 0
memory_share = 0.7

[models."org/other"]
"""


@pytest.fixture
def config(tmp_path):
    return tmp_path / "saltgate.toml"


@pytest.fixture
def serve(run, config, monkeypatch):
    def started(content, flags="", **env):
        arguments = []
        monkeypatch.setattr(server_module, "serve", lambda *given: arguments.extend(given))
        config.write_text(content)
        result = run(f"serve --port 0 {flags}", **env)
        assert result.exit_code == 0, result.output
        fixed = arguments[1].models
        aliases = {alias: name for name, one in fixed.items() for alias in one.aliases}
        return SimpleNamespace(fixed=fixed, aliases=aliases, models=arguments[2], notes=result.stderr)

    return started


def test_each_table_is_a_model_with_its_own_settings_and_share(serve):
    started = serve(TWO + '[models.third]\n[upstreams.up]\nurl = "http://127.0.0.1:1"\naliases = "big"')
    assert started.aliases == {"fast": "llama-3.2", "gpt-4o": "llama-3.2", "big": "up"}
    assert [one.model for one in started.fixed["up"].upstreams] == ["up"]
    assert {
        name: (one.model, one.threads, one.max_num_seqs, one.tiers.disk_tokens, round(one.memory_share, 6))
        for name, one in started.models.items()
    } == {
        "llama-3.2": ("org/llama", 1, 2, 0, 0.7),
        "org/other": ("org/other", 1, 1, None, 0.15),
        "third": ("third", 1, 1, None, 0.15),
    }


def test_one_name_for_an_engine_and_upstreams_is_a_pool(serve):
    tables = """
    [[upstreams.a]]
    url = "http://127.0.0.1:1"
    fallbacks = ["b"]
    [[upstreams.a]]
    url = "http://127.0.0.1:2"
    priority = 1
    [models.b]
    """
    pool = serve(tables, "--model a --max-num-seqs 7").fixed["a"]
    assert pool.member_names == ["engine", "127.0.0.1:1", "127.0.0.1:2"]
    assert (pool.engine.max_requests, pool.upstreams[1].priority, pool.fallbacks) == (7, 1, ["b"])


def test_on_a_cluster_each_model_may_have_a_whole_device(serve):
    tables = "[models.a]\nmemory_share = 1\n[models.b]\nmemory_share = 0.5\n[models.c]"
    started = serve(tables, "--ray-address 127.0.0.1:1")
    assert {name: one.memory_share for name, one in started.models.items()} == {"a": 1, "b": 0.5, "c": 1}


def test_a_flag_or_a_variable_outranks_a_table_and_says_so(serve):
    started = serve(TWO, "--max-num-seqs 3", SALTGATE_BLOCK_SIZE="16")
    assert [(one.max_num_seqs, one.block_size) for one in started.models.values()] == [(3, 16)] * 2
    assert started.notes.splitlines()[:2] == [
        "Note: saltgate.toml, model 'llama-3.2': max_num_seqs gives way to --max-num-seqs.",
        "Note: saltgate.toml, model 'llama-3.2': block_size gives way to SALTGATE_BLOCK_SIZE.",
    ]


@pytest.mark.parametrize(
    ("content", "flags", "sources"),
    [
        ("", "", {DEFAULT_MODEL: DEFAULT_MODEL}),
        ("[models.a]", "--model b", {"b": "b", "a": "a"}),
        ("[models.a]\nmodel = 'x'", "--model a", {"a": "x"}),
        ("[models.a]\nmodel = 'x'", "--model y --served-model-name a", {"a": "y"}),
        ("model = 'x'\nserved_model_name = 'a'\n[models.a]\nthreads = 1", "", {"a": "x"}),
    ],
    ids=count(),
)
def test_tables_add_to_the_flag_and_meet_it_by_served_name(serve, content, flags, sources):
    assert {name: one.model for name, one in serve(content, flags).models.items()} == sources


def test_a_table_inherits_no_speculation_that_goes_against_its_own(serve):
    models = serve("draft_model = 'd'\n[models.a]\n[models.b]\nspeculative = 'ngram'").models
    assert [one.draft_model for one in models.values()] == ["d", None]
    models = serve("speculative = 'off'\n[models.a]\n[models.b]\ndraft_model = 'd'").models
    assert [one.speculative for one in models.values()] == ["off", None]


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("[models.a]\nthread = 1", "model 'a': unknown setting 'thread'; did you mean 'threads'?"),
        ("[models.a]\nalias = 'b'", "did you mean 'aliases'?"),
        ("[models.a]\nport = 1", "model 'a': port is for the whole server"),
        ("[models.a]\nadmin_key = 'hunter2'", "model 'a': admin_key is for the whole server"),
        ("[models.a]\ngpu_memory_utilization = 0.5", "divide it with memory_share"),
        ("[models.a]\nurl = 'x'", "model 'a': url is for an upstream"),
        ("[models.a]\nthreads = 0", "model 'a': threads: 0 is not in the range"),
        ("[models.a]\nthreads = 1.5", "model 'a': threads: '1.5' is not a valid integer"),
        ("[models.a]\nthreads = true", "model 'a': threads must be a string or a number"),
        ("[models.a]\nquantization = 'int3'", "model 'a': quantization: 'int3' is not one of"),
        ("[models.a]\nmodel = ''", "model 'a': model is empty"),
        ("[models.a]\nblock-size = 1\nblock_size = 2", "model 'a': block_size is given twice"),
        ("[models.a]\nspeculative = 'draft'", "model 'a': speculative is draft, but no draft_model"),
        ("[models.qwen2.5-0.5b]\nthreads = 1", 'needs quotes, as in [models."qwen2.5-0.5b"]'),
        ("[models.org/a]", "put the name in quotes"),
        ("[models.' a']", "write ' a' as 'a'"),
        ("[models.'']", "cannot name a model"),
        ("[models]\nthreads = 1", "'threads' under [models] is not a table"),
        ("[[models]]\nmodel = 'a'", "give each model a table"),
        ("[model.a]", "give each model a table"),
        ("aliases = ['a']", "belongs in a model's table"),
        ("model = 'x'\nserved_model_name = 'a'\n[models.a]\nmodel = 'y'", "'y' here and 'x' above"),
        ("[models.a]\nmemory_share = 70", "model 'a': memory_share: 70.0 is not in the range"),
        ("[models.a]\nmemory_share = nan", "model 'a': memory_share must be a number"),
        ("[models.a]\nmemory_share = 0.7\n[models.b]\nmemory_share = 0.4", "more than 1: 'a' 0.7, 'b' 0.4"),
        ("[models.a]\nmemory_share = 1\n[models.b]", "leaves 'b' none"),
        ("[models.a]\naliases = 'b, c'", "model 'a': aliases must be a list"),
        ("[models.a]\naliases = [1]", "model 'a': aliases must be a list"),
        ("[models.a]\naliases = ['b', 'b']", "model 'a': aliases has 'b' twice"),
        ("[models.a]\naliases = ['b']\n[models.b]", "'b', which is a served name already"),
        (
            "[models.a]\naliases = ['c']\n[upstreams.b]\nurl = 'http://127.0.0.1:1'\naliases = ['c']",
            "model 'b': aliases has 'c', and so has the model 'a'",
        ),
    ],
    ids=count(),
)
def test_a_mistake_is_one_line_that_names_its_place(run, config, content, told):
    config.write_text(content + "\n")
    result = run("serve --port 0")
    [line] = result.output.splitlines()
    assert (result.exit_code, "saltgate.toml" in line, told in line) == (1, True, True), line
    assert "hunter2" not in line


@pytest.fixture
def trials(monkeypatch):
    """The settings of each, without its server. More sequences are better."""
    tried = []

    def measure(settings, _load):
        tried.append(settings)
        figures = dict.fromkeys(("goodput", "completed", "within_targets"), settings["max_num_seqs"])
        return Trial(settings, SimpleNamespace(**figures, lines=list))

    monkeypatch.setattr(tune, "_measure", measure)
    return tried


@pytest.mark.parametrize("name", ["llama-3.2", "fast", "org/llama"])
def test_tune_starts_from_a_models_table_and_writes_only_there(run, config, trials, name):
    config.write_text(TWO)
    assert run(f"tune --model {name} --try max_num_seqs=9").exit_code == 0
    assert [trials[0][key] for key in ("model", "threads", "max_num_seqs")] == ["org/llama", 1, 2]
    assert config.read_text() == TWO.replace("max-num-seqs = 2", "max-num-seqs = 9")


@pytest.mark.parametrize(
    ("content", "tables"),
    [
        ("model = ['x', 'y']\nserved_model_name = ['a', 'b']", {"a": {"model": "x", "max_num_seqs": 999}}),
        ("model = 'a'\n[models.b]\n[upstreams.c]", {"a": {"max_num_seqs": 999}, "b": {}}),
        ("model = 'a'\nmodels = {b = {}}", {"a": {"max_num_seqs": 999}, "b": {}}),
        (
            "models.a.threads = 1\nmodels.b.threads = 2",
            {"a": {"threads": 1, "max_num_seqs": 999}, "b": {"threads": 2}},
        ),
        ("[models.b]\n[upstreams.c]\n[models.a]", {"a": {"max_num_seqs": 999}, "b": {}}),
    ],
    ids=count(),
)
def test_tuning_one_of_several_models_leaves_the_others_as_they_were(run, config, trials, content, tables):
    config.write_text(content + "\n")
    assert run("tune --model a --try max_num_seqs=999").exit_code == 0
    assert tomllib.loads(config.read_text()) == tomllib.loads(content) | {"models": tables}


@pytest.mark.parametrize(
    ("flags", "told"), [("", "--model: llama-3.2, org/other"), ("--model new", 'add [models."new"]')]
)
def test_tune_does_not_guess_which_table_is_meant(run, config, trials, flags, told):
    config.write_text(TWO)
    assert (told in run(f"tune {flags}").stderr, trials, config.read_text()) == (True, [], TWO)


def test_eval_reads_the_model_as_its_table_would_serve_it(run, config, tmp_path, monkeypatch):
    def stop(engine, *_):
        raise ModelError(f"{engine.model} {engine.quantization} {engine.threads}")

    monkeypatch.setattr(evaluation, "windows_of", stop)
    config.write_text(TWO.replace("block_size = 32", "quantization = 'int4'"))
    (tmp_path / "text.txt").write_text("Some text.")
    assert "org/llama int4 1" in run("eval text.txt --model fast").stderr
    assert "org/llama fp8 1" in run("eval text.txt --model fast --quantization fp8").stderr
    assert "name one of these" in run("eval text.txt").stderr
