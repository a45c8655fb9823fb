"""Adding, changing, draining, retiring and deleting a model."""

from msgspec.structs import asdict

from saltgate.admin_ui.access import OPERATOR_OWNERS
from saltgate.admin_ui.forms.fields import Choice, CommaList, Field, Moment
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.models import FIRST_UPSTREAM, LISTING_FIELDS, SETTINGS, SOURCE, lease_fields
from saltgate.admin_ui.pages.model_editing import (
    apply,
    as_typed,
    changeable,
    errors_at_fields,
    fate_of_requests,
    is_forced,
    path_of,
    recent_users,
    running_costs,
    save,
)
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import InvalidInputError
from saltgate.billing.models.repository import definitions
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition
from saltgate.billing.models.upstreams import UpstreamConfig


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
        with errors_at_fields("upstream."):
            model = await visit.gateway.model_editor.create(visit.user.actor, _definition(form))
        return visit.go(path_of(model), f"{model.name} added.")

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
    return await save(visit, form, model, as_typed(form), f"{model.name} saved.")


@form_view("/models/{model_id}/drain", OPERATOR_OWNERS)
async def drain_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    intro = f"Requests that are running go on to their end. Until you resume it, {fate_of_requests(model)}."
    intro += await recent_users(visit, model)
    form = Form(f"Drain {model.name}", submit="Drain", back=path_of(model), intro=intro, is_dangerous=True)
    return await save(
        visit, form, model, ModelChange(draining=True), f"{model.name} drained: {fate_of_requests(model)}."
    )


@view("/models/{model_id}/resume", OPERATOR_OWNERS, "POST")
async def resume_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    return await apply(visit, model, ModelChange(draining=False), f"{model.name} resumed.")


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
        * (model.kind == "embedding")
        + await recent_users(visit, model),
        is_dangerous=True,
        initial=model,
    )
    return await save(visit, form, model, as_typed(form), f"Retirement of {model.name} set.")


@view("/models/{model_id}/reinstate", OPERATOR_OWNERS, "POST")
async def reinstate_model(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    return await apply(visit, model, ModelChange(retires_at=None), f"Retirement of {model.name} cancelled.")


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
        f"retire it instead.{await recent_users(visit, model)}{await running_costs(visit, model)}",
        is_dangerous=True,
    )

    async def act() -> Page:
        await visit.gateway.model_editor.delete(visit.user.actor, model.name, force=is_forced(form))
        return visit.go("/models", f"{model.name} deleted.")

    return await visit.submit(form, act)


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


async def _others(visit: Visit, model: Model) -> list[str]:
    async with visit.read() as tx:
        return sorted(name for name in await definitions(tx) if name != model.name)
