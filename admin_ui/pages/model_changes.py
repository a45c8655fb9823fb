"""Adding, changing, draining, retiring and deleting a model."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_OWNERS
from saltgate.admin_ui.forms.fields import Choice, CommaList, Field, Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.models import FIRST_UPSTREAM, LISTING_FIELDS, SETTINGS, SOURCE, lease_fields
from saltgate.admin_ui.pages.models import model_with_id
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import BillingError, ConflictError, InvalidInputError
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition
from saltgate.billing.models.upstreams import UpstreamConfig

Change = ModelChange | Callable[[ModelDefinition], ModelChange]

_UPSTREAM_PATH = re.compile(r"upstreams\[\d+\]\.")


class _NewModel(ModelDefinition, frozen=True):
    upstream: UpstreamConfig | None = None


@form_view("/models/new", OPERATOR_OWNERS)
async def new_model(visit: Visit) -> Page:
    name = Field("name", "Name", "What tenants call it. It cannot be changed.", required=True, is_wide=True)
    form = Form(
        "Add a model",
        [name, "An engine on this server", SOURCE, SETTINGS, "An upstream", *FIRST_UPSTREAM],
        submit="Add model",
        back="/models",
        intro="Give it an engine, an upstream or both. With both, the upstream gets what the engine fails or "
        "has no room for. You can add more upstreams afterwards.",
    )

    async def act() -> Page:
        with _errors_at_fields("upstream."):
            model = await visit.gateway.model_editor.create(visit.user.actor, _definition(form))
        return visit.go(path_of(model), "Model added.")

    return await visit.submit(form, act)


@form_view("/models/{model_id}/edit", OPERATOR_OWNERS)
async def edit_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    form = Form(
        f"Edit {model.name}",
        [
            CommaList("aliases", "Aliases", "Other names for it, with commas between them.", is_wide=True),
            CommaList(
                "fallbacks",
                "Fallbacks",
                "The models that take a request, in turn, when no member can.",
                suggestions=await _others(visit, model),
                is_wide=True,
            ),
            "What the list of models says of it. This changes no request",
            *LISTING_FIELDS,
        ],
        back=path_of(model),
        initial=model,
    )
    return await save(visit, form, model, as_typed(form), "Model saved.")


@form_view("/models/{model_id}/drain", OPERATOR_OWNERS)
async def drain_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    intro = f"Requests that are running go on to their end. Until you resume it, {fate_of_requests(model)}."
    form = Form(f"Drain {model.name}", submit="Drain", back=path_of(model), intro=intro, is_dangerous=True)
    return await save(visit, form, model, ModelChange(draining=True), "Model drained.")


@view("/models/{model_id}/resume", OPERATOR_OWNERS, "POST")
async def resume_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    await visit.gateway.model_editor.change(visit.user.actor, model.name, ModelChange(draining=False))
    return visit.go(path_of(model), "Model resumed.")


@form_view("/models/{model_id}/retire", OPERATOR_OWNERS)
async def retire_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    others = {name: name for name in await _others(visit, model)}
    when = f"In {visit.zone.key}. A time that has passed retires it at once."
    form = Form(
        f"Retire {model.name}",
        [
            Moment("retires_at", "Retires", when, zone=visit.zone, required=True),
            Choice("successor", "Successor", options=others, blank="None"),
            *lease_fields(model),
        ],
        submit="Retire",
        back=path_of(model),
        intro="It is served until then. From then on, requests for its name go to the successor, at the "
        "successor's price. Without a successor they are refused."
        + " Requests for embeddings are refused either way, with the successor's name."
        * (model.kind == "embedding"),
        is_dangerous=True,
        initial=model,
    )
    return await save(visit, form, model, as_typed(form), "Retirement set.")


@view("/models/{model_id}/reinstate", OPERATOR_OWNERS, "POST")
async def reinstate_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    await visit.gateway.model_editor.change(visit.user.actor, model.name, ModelChange(retires_at=None))
    return visit.go(path_of(model), "Retirement cancelled.")


@form_view("/models/{model_id}/delete", OPERATOR_OWNERS)
async def delete_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    form = Form(
        f"Delete {model.name}",
        lease_fields(model),
        submit="Delete",
        back=path_of(model),
        intro="Requests that are running go on to their end, and new ones are refused. Its members and their "
        "keys are forgotten. Its records, prices and costs stay. To send its callers to another model, "
        "retire it instead.",
        is_dangerous=True,
    )

    async def act() -> Page:
        await visit.gateway.model_editor.delete(visit.user.actor, model.name, force=_is_forced(form))
        return visit.go("/models", "Model deleted.")

    return await visit.submit(form, act)


def path_of(model: Model) -> str:
    return f"/models/{model.id}"


def fate_of_requests(model: Model) -> str:
    """What becomes of new requests while no member takes them."""
    return (
        f"new requests go to {', then '.join(model.fallbacks)}"
        if model.fallbacks
        else "new requests are refused"
    )


async def changeable(visit: Visit, model_id: str) -> Model:
    async with visit.read() as tx:
        model = await model_with_id(tx, model_id)
    if model.fixed:
        raise ConflictError(f"{model.name} is fixed by the server's flags or saltgate.toml; change it there.")
    return model


async def save(visit: Visit, form: Form, model: Model, change: Change, done: str) -> Page:
    """Shows a form that makes one change to a model."""

    async def act() -> Page:
        with _errors_at_fields(""):
            editor = visit.gateway.model_editor
            await editor.change(visit.user.actor, model.name, change, force=_is_forced(form))
        return visit.go(form.back, done)

    return await visit.submit(form, act)


def as_typed(form: Form) -> Change:
    """The change that a form makes, if its fields are the definition's own."""

    def change(current: ModelDefinition) -> ModelChange:
        before, after = asdict(current), asdict(form.applied_to(current))
        return ModelChange(**{name: value for name, value in after.items() if value != before[name]})

    return change


def _definition(form: Form) -> ModelDefinition:
    if not form.values["upstream.url"] and any(form.values[one.name] for one in FIRST_UPSTREAM):
        raise InvalidInputError.of("upstream.url", "is required for an upstream.")
    if not (form.values["upstream.url"] or form.values["source"]):
        raise InvalidInputError(
            "Give 'source' for an engine, or an upstream's 'upstream.url'.", param="source"
        )
    values = asdict(form.new(_NewModel))
    upstream = values.pop("upstream")
    values["upstreams"] = [upstream] if upstream else []
    return ModelDefinition(**values)


def _is_forced(form: Form) -> bool:
    return bool(form.values.get("force"))


async def _others(visit: Visit, model: Model) -> list[str]:
    async with visit.read() as tx:
        return sorted(name for name in await definitions(tx) if name != model.name)


@contextmanager
def _errors_at_fields(prefix: str) -> Iterator[None]:
    """Errors name an upstream by its place in the list. A form has only one, whose fields have `prefix`."""
    try:
        yield
    except BillingError as error:
        param = error.param and _UPSTREAM_PATH.sub(prefix, error.param)
        raise type(error)(_UPSTREAM_PATH.sub(prefix, str(error)), param=param) from None
