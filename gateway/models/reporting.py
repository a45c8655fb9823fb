"""Tells the database and the metrics how this worker sees each member. Alerts follow from that."""

import asyncio
import time
from contextlib import suppress

import structlog

from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.database import Database
from saltgate.billing.models.health import WHOLE_MODEL, note_health
from saltgate.billing.models.schemas import MemberState
from saltgate.billing.prices.offers import ModelKind
from saltgate.billing.prices.service import note_kind
from saltgate.gateway.models.model import ServedModel
from saltgate.gateway.models.registry import ModelRegistry
from saltgate.gateway.telemetry import metrics

_ROUND_SECONDS = 0.25
_CONFIRM_SECONDS = 1  # a member that is down for less raises no alert

_Subject = tuple[str, str]  # a model and a member
_Health = tuple[MemberState, str]

_log = structlog.get_logger()


class HealthReporter:
    """It writes only when its own view changes, so workers that disagree do not take turns."""

    def __init__(self, models: ModelRegistry, database: Database) -> None:
        self._models = models
        self._database = database
        self._reported: dict[_Subject, _Health] = {}
        self._published: dict[_Subject, bool] = {}
        self._down_since: dict[_Subject, float] = {}
        self._served: dict[str, ServedModel] = {}
        self._kinds: dict[ServedModel, ModelKind] = {}

    async def run(self) -> None:
        while self._models.live.is_open:  # members that this worker has hung up on are not down
            with suppress(StoreError):
                await self._report()
            await asyncio.sleep(_ROUND_SECONDS)

    async def _report(self) -> None:
        served, now = self._models.served, time.monotonic()
        seen = {
            (name, member): one for name, model in served.items() for member, one in _health(model).items()
        }
        self._publish(seen)
        self._down_since = {one: self._down_since.get(one, now) for one in seen if seen[one][0] == "down"}
        # A change of a model may have deleted its rows.
        self._reported = {
            one: health
            for one, health in self._reported.items()
            if one in seen and served[one[0]] is self._served.get(one[0])
        }
        await self._note_kinds(served)
        self._served = served
        for subject, health in seen.items():
            is_sure = health[0] != "down" or now - self._down_since[subject] >= _CONFIRM_SECONDS
            if is_sure and health[0] != "loading" and health != self._reported.get(subject):
                async with self._database.write() as tx:
                    await note_health(tx, *subject, *health)
                self._reported[subject] = health

    async def _note_kinds(self, served: dict[str, ServedModel]) -> None:
        self._kinds = {model: kind for model, kind in self._kinds.items() if served.get(model.name) is model}
        for model in served.values():
            if (kind := model.kind) and kind != self._kinds.get(model):
                async with self._database.write() as tx:
                    await note_kind(tx, model.name, kind)
                self._kinds[model] = kind
                if kind == "embedding" and model.definition.fallbacks:
                    _log.warning("an embedding model uses no fallbacks; remove them", model=model.name)

    def _publish(self, seen: dict[_Subject, _Health]) -> None:
        """A series cannot be removed from the workers' shared files, so one that is gone is left at 1."""
        now = {subject: state != "down" for subject, (state, _) in seen.items() if subject[1] != WHOLE_MODEL}
        for subject, is_up in (dict.fromkeys(self._published, True) | now).items() - self._published.items():
            with suppress(OSError):  # no room for a new series
                metrics.member_up.labels(*subject).set(is_up)
        self._published = now


def _health(model: ServedModel) -> dict[str, _Health]:
    members = model.health
    draining = {one.name for one in model.members if one.policy.is_draining}
    states = {state for name, (state, _) in members.items() if name not in draining}
    if "up" in states or "loading" in states:
        return members | {WHOLE_MODEL: ("up" if "up" in states else "loading", "")}
    causes = (f"{name}: {'draining' if name in draining else why}" for name, (_, why) in members.items())
    return members | {WHOLE_MODEL: ("down", "; ".join(causes))}
