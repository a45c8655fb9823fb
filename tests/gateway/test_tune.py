import tomllib
from types import SimpleNamespace

import pytest

from saltgate.gateway.bench.tuning import Trial, best_of


def report(goodput, completed=10, within=10, speed=1):
    return SimpleNamespace(
        goodput=goodput, completed=completed, within_targets=within, requests_per_second=speed
    )


def test_each_setting_is_tried_with_the_best_of_the_others_and_noise_wins_nothing():
    reports = {
        (2, "x"): report(2),
        (3, "x"): None,
        (2, "y"): report(2.04),
        (2, "z"): report(9, completed=2, within=2),
    }
    first = Trial({"a": 1, "b": "x"}, report(1))
    best = best_of(
        first, {"a": [1, 2, 3], "b": "yz"}, lambda settings: reports.pop((settings["a"], settings["b"]))
    )
    assert (best.settings, reports) == ({"a": 2, "b": "x"}, {})


def test_without_any_goodput_throughput_decides():
    assert Trial({}, report(0, within=0, speed=2)).beats(Trial({}, report(0, within=0)))


def test_it_tries_real_servers_and_writes_settings_beside_what_the_file_has(run, tmp_path, tiny_model):
    config = tmp_path / "saltgate.toml"
    kept = f'# Ours\nmodel = "{tiny_model}"\ndatabase_url = "postgresql://127.0.0.1:1/none"\n'
    config.write_text(f'{kept}max-num-batched-tokens = 1\n\n[upstreams.other]\nurl = "http://127.0.0.1:1"\n')
    config.chmod(0o600)
    held = "--quantization int8 --speculative off --per-token-target-ms 5000 --max-num-seqs 4 --threads 1"
    traffic = "--requests 8 --input-tokens 300 --output-tokens 2 "
    traffic += "--first-token-target 60000 --per-token-target 60000"
    result = run(f"tune {held} {traffic} --try max-num-batched-tokens=256")
    assert (result.exit_code, result.stdout.count("Trying")) == (0, 2), result.output
    written = tomllib.loads(text := config.read_text())
    assert (written["max-num-batched-tokens"], written["quantization"], written["max_num_seqs"]) == (
        256,
        "int8",
        4,
    )
    assert (text.startswith(kept), list(written["upstreams"]["other"]), config.stat().st_mode & 0o777) == (
        True,
        ["url"],
        0o600,
    )


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ("--try port=1", "give one of"),
        ("--try quantization=int3", "int3"),
        ("--model a --model b", "one model"),
        ("--output missing/saltgate.toml", "cannot write"),
        ("--model ./missing", "missing"),
    ],
)
def test_bad_options_are_named_and_nothing_is_written(run, tmp_path, options, told):
    result = run(f"tune {options}")
    assert (result.exit_code != 0, told in result.output, list(tmp_path.glob("*.toml"))) == (True, True, [])
