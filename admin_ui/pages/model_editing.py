"""What the pages that change a model or its members share."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from msgspec.structs import asdict

from saltgate.admin_ui.forms.form import Form
from saltgate.admin_ui.pages.models import model_with_id
from saltgate.admin_ui.visit import Page, Visit
from saltgate.billing.core.errors import BillingError, ConflictError
from saltgate.billing.costs.repository import all_costs
from saltgate.billing.metering.model_users import users_of
from saltgate.billing.models.repository import get_stored
from saltgate.billing.models.schemas import Model, ModelChange, ModelDefinition

Change = ModelChange | Callable[[ModelDefinition], ModelChange]

_UPSTREAM_PATH = re.compile(r"upstreams\[\d+\]\.")
_RECENT_DAYS = 30
_MOST_NAMED = 5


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
        with errors_at_fields(""):
            return await apply(visit, model, change, done, force=is_forced(form))

    return await visit.submit(form, act)


async def apply(visit: Visit, model: Model, change: Change, done: str, *, force: bool = False) -> Page:
    """Makes a change, and goes to the model's page. That says `done` only if the change made a difference."""
    before = await _stored(visit, model)
    await visit.gateway.model_editor.change(visit.user.actor, model.name, change, force=force)
    is_same = await _stored(visit, model) == before
    return visit.go(path_of(model), f"{model.name} was like that already." if is_same else done)


async def running_costs(visit: Visit, model: Model, member: str | None = None) -> str:
    """A sentence for each hourly cost without an end, since none ends with its member."""
    async with visit.read() as tx:
        costs = await all_costs(tx, model.name, member)
    running = (one for one in costs if one.per_hour and not (one.ends_at or one.withdrawn_at))
    return "".join(f" The cost of {one.member}, {one.rates_text}, runs until you end it." for one in running)


def as_typed(form: Form) -> Change:
    """The change that a form makes, if its fields are the definition's own."""

    def change(current: ModelDefinition) -> ModelChange:
        before, after = asdict(current), asdict(form.applied_to(current))
        return ModelChange(**{name: value for name, value in after.items() if value != before[name]})

    return change


def is_forced(form: Form) -> bool:
    return bool(form.values.get("force"))


async def _stored(visit: Visit, model: Model) -> object:
    async with visit.read() as tx:
        stored = await get_stored(tx, model.name)
    return stored.definition, stored.api_keys


async def recent_users(visit: Visit, model: Model) -> str:
    """A sentence on whom a change reaches."""
    async with visit.read() as tx:
        names = await users_of(tx, model.name, tx.now - timedelta(days=_RECENT_DAYS))
    more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
    return (
        f" In the last {_RECENT_DAYS} days it was used by {', '.join(names[:_MOST_NAMED]) or 'nobody'}{more}."
    )


@contextmanager
def errors_at_fields(prefix: str) -> Iterator[None]:
    """Errors name an upstream by its place in the list. A form has only one, whose fields have `prefix`."""
    try:
        yield
    except BillingError as error:
        param = error.param and _UPSTREAM_PATH.sub(prefix, error.param)
        raise type(error)(_UPSTREAM_PATH.sub(prefix, str(error)), param=param) from None
