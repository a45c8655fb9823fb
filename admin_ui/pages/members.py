"""Adding, changing, draining and removing a model's members. The query's `member` names one.

Each change is made to the definition as it is when the form is sent, so it undoes nobody else's.
"""

from collections.abc import Callable

from msgspec import UNSET
from msgspec.structs import asdict, replace

from saltgate.admin_ui.access import OPERATOR_OWNERS
from saltgate.admin_ui.forms.fields import Field
from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.forms.models import (
    ENGINE_FIELDS,
    FORCE,
    OTHER_WEIGHTS,
    STORED_KEY,
    lease_fields,
    upstream_fields,
)
from saltgate.admin_ui.pages.model_editing import (
    Change,
    apply,
    as_typed,
    changeable,
    fate_of_requests,
    path_of,
    running_costs,
    save,
)
from saltgate.admin_ui.visit import Page, Visit, form_view, view
from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError
from saltgate.billing.models.schemas import Member, Model, ModelChange, ModelDefinition
from saltgate.billing.models.upstreams import ENGINE, UpstreamConfig


@form_view("/models/{model_id}/engine", OPERATOR_OWNERS)
async def set_engine(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    intro = (
        "New weights or settings load beside the old, and take over when they are ready. If they fail to "
        "load, the old go on serving."
    )
    form = Form(
        f"Edit the engine of {model.name}" if model.source else f"Add an engine to {model.name}",
        [*ENGINE_FIELDS, *[OTHER_WEIGHTS] * (model.kind == "embedding")],
        back=path_of(model),
        intro=intro if model.source else "It takes requests once it has loaded.",
        initial=model,
    )
    return await save(
        visit,
        form,
        model,
        as_typed(form),
        f"The engine of {model.name} saved. New weights or settings take over once loaded.",
    )


@form_view("/models/{model_id}/upstreams/new", OPERATOR_OWNERS)
async def add_upstream(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    name = Field("name", "Member's name", "For records and costs. Empty is its host and port.")
    form = Form(
        f"Add an upstream to {model.name}",
        upstream_fields(model, name),
        submit="Add upstream",
        back=path_of(model),
        initial={"weight": 1, "priority": 0},
    )

    def change(current: ModelDefinition) -> ModelChange:
        return ModelChange(upstreams=[*current.upstreams, form.new(UpstreamConfig, force=UNSET)])

    return await save(visit, form, model, change, f"Upstream added to {model.name}.")


@form_view("/models/{model_id}/upstreams/edit", OPERATOR_OWNERS)
async def edit_upstream(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    member = _member(visit, model)
    form = Form(
        f"Edit {member.name}",
        upstream_fields(model, *[STORED_KEY] * member.has_api_key),
        back=path_of(model),
        intro=f"An upstream of {model.name}. Requests that are running end where they began.",
        initial=asdict(_upstream(model, member.name)) | {"api_key": None},
    )

    def edited(current: UpstreamConfig) -> UpstreamConfig:
        key, is_removed = form.values["api_key"], form.values.get(STORED_KEY.name)
        if key and is_removed:
            raise InvalidInputError("Either type a new key or remove the stored one.", param=STORED_KEY.name)
        if key:  # it must go only to the server that its owner saw
            form.check_unchanged("url", current)
        return form.applied_to(current, api_key=None if is_removed else key or UNSET)

    return await save(visit, form, model, _of_upstream(member.name, edited), f"{member.name} saved.")


@form_view("/models/{model_id}/members/drain", OPERATOR_OWNERS)
async def drain_member(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    name = _member(visit, model).name
    intro = f"Its running requests go on to their end. Until you resume it, {_fate_without(model, name)}."
    title = f"Drain {_called(name)} of {model.name}"
    form = Form(title, submit="Drain", back=path_of(model), intro=intro, is_dangerous=True)
    return await save(
        visit, form, model, _draining(name, True), f"Drained {_called(name)}: {_fate_without(model, name)}."
    )


@view("/models/{model_id}/members/resume", OPERATOR_OWNERS, "POST")
async def resume_member(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    name = _member(visit, model).name
    return await apply(visit, model, _draining(name, False), f"Resumed {_called(name)}.")


@form_view("/models/{model_id}/members/remove", OPERATOR_OWNERS)
async def remove_member(visit: Visit, model_id: str) -> Page:
    model = await changeable(visit, model_id)
    member = _member(visit, model)
    is_engine, leaves_only_the_engine = member.name == ENGINE, model.member_names == [ENGINE, member.name]
    loss = "The engine then stops. " * is_engine + "Its key is forgotten. " * member.has_api_key
    form = Form(
        f"Remove {_called(member.name)} of {model.name}",
        lease_fields(model) if is_engine else [FORCE] * leaves_only_the_engine,
        submit="Remove",
        back=path_of(model),
        intro=f"Its running requests go on to their end, and {_fate_without(model, member.name)}. {loss}"
        f"Its records and costs stay.{await running_costs(visit, model, member.name)}",
        is_dangerous=True,
    )

    def change(current: ModelDefinition) -> ModelChange:
        if current.member_names == [member.name]:
            raise ConflictError("This is the model's only member. Add another first, or delete the model.")
        if is_engine:
            return ModelChange(source=None)
        return ModelChange(upstreams=[one for one in current.upstreams if one.name != member.name])

    return await save(visit, form, model, change, f"Removed {_called(member.name)} from {model.name}.")


def _member(visit: Visit, model: Model) -> Member:
    for member in model.members:
        if member.name == visit.query.get("member"):
            return member
    raise NotFoundError(f"{model.name} has no such member.")


def _upstream(model: ModelDefinition, name: str) -> UpstreamConfig:
    for upstream in model.upstreams:
        if upstream.name == name:
            return upstream
    raise NotFoundError(f"{model.name} has no such upstream.")


def _of_upstream(name: str, edited: Callable[[UpstreamConfig], UpstreamConfig]) -> Change:
    def change(current: ModelDefinition) -> ModelChange:
        new = edited(_upstream(current, name))
        return ModelChange(upstreams=[new if one.name == name else one for one in current.upstreams])

    return change


def _draining(name: str, draining: bool) -> Change:
    if name == ENGINE:
        return lambda current: ModelChange(engine=replace(current.engine, draining=draining))
    return _of_upstream(name, lambda current: replace(current, draining=draining))


def _called(name: str) -> str:
    return "the engine" if name == ENGINE else f"the member {name}"


def _fate_without(model: Model, name: str) -> str:
    drained = {one.name for one in model.upstreams if one.draining} | {
        ENGINE if model.engine.draining else name
    }
    able = (one.name for one in model.members if one.state not in ("down", "loading"))
    if others := [one for one in able if one != name and one not in drained]:
        return f"new requests go to {', '.join(others)}"
    return f"{fate_of_requests(model)}, since no other member is ready for them"
