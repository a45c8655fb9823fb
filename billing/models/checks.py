"""What makes a definition valid, alone and beside the other models."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.fields import checked_label, checked_time, optional_label
from saltgate.billing.models.listing import checked_listing
from saltgate.billing.models.schemas import EngineMember, ModelDefinition
from saltgate.billing.models.upstreams import UpstreamConfig, checked_upstreams
from saltgate.billing.prices.offers import ModelKind


def checked_definition(given: ModelDefinition, known: Sequence[UpstreamConfig] = ()) -> ModelDefinition:
    """The definition with its defaults filled in. `known` are the upstreams that the model had."""
    name, source = checked_label(given.name, "name"), optional_label(given.source, "source")
    if {"", ".", ".."} & set(name.split("/")):
        raise InvalidInputError.of(
            "name", "must not begin or end with '/' or have '//', '/./' or '/../' in it."
        )
    if not (source or given.upstreams):
        raise InvalidInputError("A model needs a 'source' for an engine, or 'upstreams'.", param="source")
    if not source and (given.settings or given.engine != EngineMember()):
        raise InvalidInputError.of(
            "settings" if given.settings else "engine", "needs a 'source' to apply to."
        )
    if given.successor and not given.retires_at:
        raise InvalidInputError.of("successor", "needs 'retires_at', from which it takes the requests.")
    return replace(
        given,
        name=name,
        source=source,
        settings={key.replace("-", "_"): given.settings[key] for key in sorted(given.settings)},
        upstreams=checked_upstreams(name, given.upstreams, known),
        aliases=list(dict.fromkeys(checked_label(one, "aliases") for one in given.aliases)),
        fallbacks=list(dict.fromkeys(checked_label(one, "fallbacks") for one in given.fallbacks)),
        retires_at=given.retires_at and checked_time(given.retires_at, "retires_at"),
        successor=optional_label(given.successor, "successor"),
        listing=checked_listing(given.listing),
    )


def check_kinds(
    model: ModelDefinition,
    kind: ModelKind | None,
    others: Mapping[str, ModelKind],
    before: ModelDefinition | None = None,
) -> None:
    """Refuses a member, a fallback or a successor that could not take the requests of a model of `kind`.

    One that it had `before` may stay, since a kind may be found late.
    """
    had = [*before.fallbacks, before.successor] if before else []
    for index, upstream in enumerate(model.upstreams):
        if upstream.model_kind not in (None, kind):
            raise InvalidInputError.of(f"upstreams[{index}].model_kind", f"must be the model's, {kind}.")
    if kind == "embedding" and any(one not in had for one in model.fallbacks):
        raise InvalidInputError.of(
            "fallbacks",
            "cannot be used for an embedding model, since another's vectors would not fit its own. "
            "Add a server with the same weights as an upstream, with a later priority.",
        )
    for param, name in (*(("fallbacks", one) for one in model.fallbacks), ("successor", model.successor)):
        if kind and name and name not in had and others.get(name, kind) != kind:
            raise InvalidInputError.of(
                param, f"must be a model for {kind}, and {name!r} is for {others[name]}."
            )


def check_stays_itself(
    before: ModelDefinition, kind_before: ModelKind | None, model: ModelDefinition, kind: ModelKind | None
) -> None:
    """Refuses a change after which callers' programs would fail, or their stored vectors would be useless."""
    param = "source" if model.source != before.source else "upstreams"
    if kind_before and kind != kind_before:
        message = (
            f"{model.name!r} is for {kind_before}, and would be for {kind}. Add a new model, or use force."
        )
        raise ConflictError(message, param=param)
    if kind == "embedding" and (new := model.weights - before.weights):
        raise ConflictError(
            f"{min(new)!r} may have other weights than {model.name!r} has had, and so vectors that "
            "do not fit those that tenants have stored. Add it as a new model, or use force if the weights "
            "are the same.",
            param=param,
        )


def check_among(
    model: ModelDefinition, others: Mapping[str, ModelDefinition], before: ModelDefinition | None = None
) -> None:
    """Refuses a name that is taken, and a fallback or a successor that leads nowhere.

    One that it had `before` may stay, since a fixed model can go without notice.
    """
    had = [*before.fallbacks, before.successor] if before else []
    owners = {name: one.name for one in others.values() for name in (one.name, *one.aliases)}
    if model.name in owners:
        raise ConflictError(f"{model.name!r} is an alias of {owners[model.name]!r}.", param="name")
    for alias in model.aliases:
        if owner := (owners | {model.name: model.name}).get(alias):
            raise ConflictError(f"The alias {alias!r} is a name of {owner!r} already.", param="aliases")
    for param, name in (*(("fallbacks", one) for one in model.fallbacks), ("successor", model.successor)):
        if name and name not in others and name not in had:
            known = ", ".join(others) or "none"
            raise InvalidInputError.of(param, f"must name another model, not {name!r}. The others: {known}.")
    line, heir = [model.name], model.successor
    while heir and heir in others and heir not in line:
        line, heir = [*line, heir], others[heir].successor
    if heir and heir in line:
        raise InvalidInputError.of("successor", f"leads in a circle: {', '.join([*line, heir])}.")
