import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from saltgate.billing.core.amounts import encode_amount
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.core.months import Calendar
from saltgate.gateway.importing.litellm.access import ModelNames
from saltgate.gateway.importing.litellm.accounts import Accounts
from saltgate.gateway.importing.litellm.config import Config
from saltgate.gateway.importing.litellm.export import Export
from saltgate.gateway.importing.litellm.limits import LimitReader
from saltgate.gateway.importing.litellm.rows import Key
from saltgate.gateway.importing.report import Differences
from tests.support.litellm import SAMPLES, key

NOW = datetime(2027, 3, 10, 12, tzinfo=UTC)


def later(**span):
    return (NOW + timedelta(**span)).isoformat().replace("+00:00", "Z")


def stated(limits):
    given = msgspec.to_builtins(limits, enc_hook=encode_amount)
    given["models"] = {name: stated(one) for name, one in (given.get("models") or {}).items()} or None
    return {name: value for name, value in given.items() if value is not None}


@pytest.fixture
def limits_of(tmp_path):
    """The limits of each tenant and key by its label, or the cause if it is left out."""
    names = ModelNames(Config.read(SAMPLES / "config.yaml", {}), [])

    def limits_of(*records, users_share_budgets=False):
        (tmp_path / "export.json").write_text(json.dumps(records))
        export, limits = Export([tmp_path / "export.json"]), LimitReader(names, Calendar(), NOW)
        accounts = Accounts(export, limits, Differences(), users_share_budgets=users_share_budgets)
        found = {f"{row.noun} {row.name}": cause for row, cause in accounts.left_out}
        for tenant in accounts.tenants():
            found[tenant.label] = stated(tenant.tenant.limits)
            found |= {one.label: stated(one.key.limits) for one in tenant.keys}
        return found

    return limits_of


def spent(budget, amount, until):
    return {"prior_spend": [{"budget": budget, "amount": amount, "until": until}]}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_budget": 10.1, "spend": 0.1 + 0.2}, {"total_budget": "9.799999999999"}),
        ({"max_budget": 10, "spend": 10.5}, {"total_budget": "0"}),
        ({"max_budget": 0}, {"total_budget": "0"}),
        ({"spend": 7, "budget_duration": "30d"}, {}),
        (
            {"max_budget": 100, "spend": 90, "budget_duration": "30d"},
            {"monthly_budget": "100"} | spent("monthly_budget", "90", "2027-04-01T00:00:00Z"),
        ),
        (
            {"max_budget": 5, "spend": 6, "budget_duration": "24h", "budget_reset_at": later(hours=12)},
            {"daily_budget": "5"} | spent("daily_budget", "5", later(hours=12)),
        ),
        (
            {"max_budget": 5, "spend": 4, "budget_duration": "1mo", "budget_reset_at": later(hours=-1)},
            {"monthly_budget": "5"},
        ),
        (
            {"max_budget": 70, "spend": 64, "budget_duration": "weekly", "budget_reset_at": later(hours=60)},
            {"daily_budget": "10"} | spent("daily_budget", "8", later(hours=60)),
        ),
        ({"max_budget": 2, "budget_duration": "1h"}, {"daily_budget": "2"}),
        (
            {"max_budget": 9, "budget_limits": [{"max_budget": 1, "budget_duration": "1d"}]},
            {"daily_budget": "1", "total_budget": "9"},
        ),
        (
            {"model_max_budget": {"smart": {"budget_limit": 1e-7, "time_period": "1d", "tpm_limit": 50}}},
            {"models": {"gpt-4o": {"tokens_per_minute": 50, "daily_budget": "0.0000001"}}},
        ),
        ({"tpm_limit": 2**63 - 1}, {"tokens_per_minute": 10**12}),
        ({"rpm_limit": 0}, {"requests_per_minute": 1, "allowed_models": []}),
        ({"models": ["open-weights", "smart", "later"]}, {"allowed_models": ["gpt-4o", "later", "llama"]}),
        ({"models": ["gpt-*"]}, {"allowed_models": ["gpt-4o"]}),
        ({"models": ["mistral/*"]}, {"allowed_models": []}),
        ({"models": ["no-default-models"]}, {"allowed_models": []}),
        ({"models": ["all-team-models"], "allowed_routes": ["llm_api_routes"]}, {}),
    ],
)
def test_a_keys_limits_are_never_wider(limits_of, given, expected):
    assert limits_of(key("k", **given))["key k"] == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"blocked": True}, "blocked"),
        ({"expires": later(seconds=-1)}, "expired"),
        ({"deleted_at": later(days=-1)}, "deleted"),
        ({"allowed_routes": ["info_routes"]}, "allowed_routes"),
        ({"team_id": "litellm-dashboard"}, "sign-in"),
        ({"team_id": "t"}, "its team is not in the export"),
        ({"user_id": "u"}, "its user is not in the export"),
        ({"budget_id": "b"}, "its budget is not in the export"),
        ({"org_id": "o"}, "its organization is not in the export"),
        ({"project_id": "p"}, "its project is not in the export"),
    ],
)
def test_a_key_that_could_do_more_here_is_left_out(limits_of, given, cause):
    assert cause in limits_of(key("k", **given))["key k"]


def test_a_budget_row_fills_in_what_a_key_lacks(limits_of):
    tier = {"budget_id": "b", "max_budget": 5, "rpm_limit": 10}
    found = limits_of(key("a", budget_id="b", spend=1), key("b", budget_id="b", rpm_limit=20), tier)
    assert found["key a"] == {"requests_per_minute": 10, "total_budget": "4"}
    assert found["key b"] == {"requests_per_minute": 20, "total_budget": "5"}


def test_limits_that_are_shared_are_divided(limits_of):
    own = {"budget_id": "own", "max_budget": 10, "allowed_models": ["llama"]}
    member = {"team_id": "t", "user_id": "ann", "spend": 4, "litellm_budget_table": own}
    found = limits_of(
        {"organization_id": "o", "spend": 100, "litellm_budget_table": {"budget_id": "o", "max_budget": 300}},
        {"team_id": "t", "organization_id": "o", "team_memberships": [member]}
        | {"metadata": {"team_member_budget_id": "usual"}},
        {"team_id": "small", "organization_id": "o", "max_budget": 30},
        {"budget_id": "usual", "max_budget": 1},
        *(key(name, team_id="t", user_id=name[:3]) for name in ("ann 1", "ann 2", "bob")),
    )
    assert (found["team t"], found["team small"]) == ({"total_budget": "100"}, {"total_budget": "30"})
    assert found["key ann 1"] == found["key ann 2"] == {"total_budget": "3", "allowed_models": ["llama"]}
    assert found["key bob"] == {"total_budget": "1"}


def test_a_users_rates_cover_all_their_keys_and_their_budget_only_if_told(limits_of):
    records = (
        {"user_id": "u", "max_budget": 8, "rpm_limit": 10, "models": ["llama"]},
        {"team_id": "t"},
        *(key("own", user_id="u"), key("team's", user_id="u", team_id="t")),
    )
    found = limits_of(*records)
    assert found["user u"] == {"requests_per_minute": 5, "total_budget": "8", "allowed_models": ["llama"]}
    assert found["key team's"] == {"requests_per_minute": 5}
    found = limits_of(*records, users_share_budgets=True)
    assert found["user u"]["total_budget"] == found["key team's"]["total_budget"] == "4"


def test_every_form_of_export_gives_the_same_rows(tmp_path):
    expected = Export([SAMPLES / "keys.json"]).rows(Key)
    rows = json.loads((SAMPLES / "keys.json").read_text())["keys"]
    table = (SAMPLES / "keys.csv").read_text()
    forms = [
        table.encode(),
        (table + "(3 rows)\n").replace("\n", "\r\n").encode("utf-16"),
        (table + "team_id,team_alias\nteam-1,Acme\n").encode(),
        "\n".join(map(json.dumps, rows)).encode(),
        "".join(json.dumps({"keys": [row], "total_count": 3}) for row in rows).encode(),
        json.dumps([{"team_id": "team-1", "keys": rows}]).encode(),
        json.dumps([{"key": row["token"], "info": row | {"token": None}} for row in rows]).encode(),
    ]
    for form in forms:
        (tmp_path / "export").write_bytes(form)
        assert Export([tmp_path / "export"]).rows(Key) == expected, form


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('{"keys": ["88dc28d0"], "total_count": 1}', "return_full_object=true"),
        ('{"error": {"message": "sk-secret-of is wrong"}}', "an error from LiteLLM"),
        ('[{"token": "secret-of"}]', "record 1: token"),
        ('[{"team_id": "t", "max_budget": NaN}]', "max_budget"),
        ("\n", "is empty"),
        ('[{"team_id": "t"', "line 1: this is not JSON"),
        ("team_id;max_budget\nt;10,5", "line 2: max_budget"),
        ("team_id,budget_reset_at\nt,01/02/2027", "line 2: budget_reset_at must be a time"),
        ("team_id,max_budget\nt", "line 2: it has 1 cells"),
        ("team_id,max_budget,max_budget\nt,1,2", "two columns have one name"),
        (" team_id | max_budget\n---------+-----", "give psql --csv"),
    ],
)
def test_a_bad_export_is_refused_with_the_place(tmp_path, text, error):
    (tmp_path / "export").write_text(text)
    with pytest.raises(InvalidInputError, match=error) as raised:
        Export([tmp_path / "export"])
    assert "secret-of" not in str(raised.value)
