"""From LiteLLM's model groups to models, with their prices and their members' costs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.currencies import rounded_down
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.costs.schemas import TokenCosts
from saltgate.billing.models.checks import checked_definition
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.prices.schemas import Rates
from saltgate.gateway.importing.litellm.config import Config, Deployment, UnsetVariableError
from saltgate.gateway.importing.litellm.deployments import Member, Prices, UnusableError, member_of
from saltgate.gateway.importing.litellm.values import Fields, converted, exact, one_line
from saltgate.gateway.importing.report import Differences
from saltgate.gateway.importing.schemas import ImportedModel

_MOST_FALLBACKS = 4
_HEAVIEST = 1000
_PLACES = 10  # of a rate for a million tokens, so that one token's cost has 16
_FEATURES = {
    "tools": "supports_function_calling",
    "structured_outputs": "supports_response_schema",
    "reasoning": "supports_reasoning",
}


def models_of(
    config: Config, described: Sequence[Deployment], differences: Differences
) -> dict[str, ImportedModel | None]:
    """Each model group by its name, with `None` for one that is left out.

    `described` is LiteLLM's /model/info, which has the prices from its own table.
    """
    groups: defaultdict[str, list[Deployment]] = defaultdict(list)
    for deployment in config.sections.model_list:
        groups[one_line(deployment.model_name)].append(deployment)
    models: dict[str, ImportedModel | None] = {}
    for name, deployments in groups.items():
        members = _members(name, deployments, config, differences)
        note = partial(differences.add, f"model {name}")
        models[name] = _model(name, members, config, described, note) if members else None
    for name in dict.fromkeys(one_line(one.model_name) for one in described):
        if name not in groups and name not in config.aliases:
            models[name] = None
            cause = "it is only in LiteLLM's database, which gives out no api_key; add it to the config"
            differences.add(f"model {name}", f"Left out: {cause}.")
    for alias, name in config.aliases.items():
        if not models.get(name):
            differences.add(f"alias {alias}", "Left out: its model is not imported.")
    return models


def _members(
    name: str, deployments: list[Deployment], config: Config, differences: Differences
) -> list[Member]:
    """None at all if one lacks a variable: a second run adds a model, but no member to one that is here."""
    members, is_whole = [], True
    for number, deployment in enumerate(deployments, 1):
        subject = f"model {name}, deployment {number}" if len(deployments) > 1 else f"model {name}"
        try:
            members.append(member_of(deployment, config, subject, partial(differences.add, subject)))
        except UnusableError as error:
            differences.add(subject, f"Left out: {error}.")
        except UnsetVariableError as error:
            is_whole = False
            differences.add(f"model {name}", f"Left out: {error} is not set. Set it, and import again.")
    return members if is_whole else []


def _model(
    name: str,
    members: list[Member],
    config: Config,
    described: Sequence[Deployment],
    note: Callable[[str], None],
) -> ImportedModel:
    if len(fallbacks := config.fallbacks_of(name)) > _MOST_FALLBACKS:
        note(f"Only its first {_MOST_FALLBACKS} fallbacks are kept.")
    if fallbacks and any(one.server["model_kind"] == "embedding" for one in members):
        fallbacks = []
        note("Its fallbacks are left out, since another model's vectors could not be compared with its own.")
    aliases = [alias for alias, model in config.aliases.items() if model == name and alias != name]
    given = {"name": name, "upstreams": _upstreams(members), "listing": _listing(members)}
    given |= {"aliases": aliases, "fallbacks": fallbacks[:_MOST_FALLBACKS]}
    unchecked = converted(given, ModelDefinition, f"model {name}")
    try:
        definition = checked_definition(unchecked)
    except InvalidInputError as error:
        raise InvalidInputError(f"model {name}: {error}") from None
    costs = [_costs(member, name, described) for member in members]
    by_member = {one.name: cost for one, cost in zip(definition.upstreams, costs, strict=True) if cost}
    return ImportedModel(definition, _rates(members, costs, config, note), by_member)


def _upstreams(members: list[Member]) -> list[Fields]:
    """A deployment with no `order` comes after those with one, and one with no share after those with one."""
    weights = _weights(members)
    ranks = [
        (one.params.order is None, one.params.order or 0, not weight)
        for one, weight in zip(members, weights, strict=True)
    ]
    ids = [one_line(str(one.info.id or "")) for one in members]
    return [
        member.server
        | {
            "name": name if ids.count(name) == 1 else "",
            "weight": weight or 1,
            "priority": sorted(set(ranks)).index(rank),
            "max_requests": member.params.max_parallel_requests or None,
            "first_token_timeout_ms": round(min(member.params.stream_timeout or 0, 600) * 1000) or None,
            "max_model_len": member.info.max_input_tokens or None,
        }
        for member, name, weight, rank in zip(members, ids, weights, ranks, strict=True)
    ]


def _weights(members: list[Member]) -> list[int]:
    """Whole numbers in the proportion of the first of weight, rpm and tpm that any deployment has."""
    for field in ("weight", "rpm", "tpm"):
        if largest := max(shares := [exact(getattr(one.params, field) or 0) for one in members]):
            fits = largest <= _HEAVIEST and all(share.denominator == 1 for share in shares)
            scale = 1 if fits else _HEAVIEST / largest
            return [max(1, round(share * scale)) if share else 0 for share in shares]
    return [1] * len(members)


def _listing(members: list[Member]) -> Fields:
    features = [
        ours for ours, theirs in _FEATURES.items() if all(getattr(one.info, theirs) for one in members)
    ]
    longest = min(filter(None, (one.info.max_output_tokens for one in members)), default=None)
    return {"features": features or None, "max_output_length": longest}


def _costs(member: Member, name: str, described: Sequence[Deployment]) -> TokenCosts | None:
    """LiteLLM describes a model that is not in its table as free, so only the config can say that one is."""
    alike = (
        converted(one.model_info, Prices, f"/model/info of {name}")
        for one in described
        if one_line(one.model_name) == name and one.litellm_params.get("model") == member.params.model
    )
    sources = [
        member.params,
        member.info,
        *(one for one in alike if one.output_cost_per_token or one.input_cost_per_token),
    ]
    given = [
        next((price for one in sources if (price := getattr(one, field)) is not None), None)
        for field in Prices.__struct_fields__
    ]
    prompt, output, read = (None if one is None else _amount(exact(one) * 10**6) for one in given)
    if member.server["model_kind"]:
        output, read = Amount(), None
    return None if prompt is None or output is None else TokenCosts(prompt, output, read)


def _rates(
    members: list[Member], costs: list[TokenCosts | None], config: Config, note: Callable[[str], None]
) -> Rates | None:
    """The highest of the members' rates, so that no budget buys more than it did."""
    charged = set()
    for member, cost in zip(members, costs, strict=True):
        if cost is None:
            return None
        margin, has_fee = config.margin_of(member.provider)
        if has_fee:
            note("A margin's fixed_amount has no equal, and is not in the price.")
        rates = cost.input, cost.output, cost.input if cost.cache_read is None else cost.cache_read
        charged.add(tuple(_amount(rate.fraction * (1 + margin)) for rate in rates))
    if len(charged) > 1:
        note("Its deployments' prices differ. A model has one price here, which takes the highest rates.")
    prompt, output, read = map(max, zip(*charged, strict=True))
    return Rates(prompt) if all(one.server["model_kind"] for one in members) else Rates(prompt, output, read)


def _amount(rate: Fraction) -> Amount:
    """To the nearest, since LiteLLM's own table has rates such as 2.9999999999999997e-06."""
    return rounded_down(rate + Fraction(1, 2 * 10**_PLACES), _PLACES)
