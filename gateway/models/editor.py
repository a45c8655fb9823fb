"""Changes to models, for the API, the CLI and the console. Each is tried out before it is stored."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from msgspec import UNSET

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.database import Database
from saltgate.billing.core.store.installation import lock_installation
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import reports, repository, service
from saltgate.billing.models.api_keys import with_stored_key
from saltgate.billing.models.checks import check_kinds, check_stays_itself
from saltgate.billing.models.schemas import EngineSpec, Model, ModelChange, ModelDefinition
from saltgate.billing.models.upstreams import ENGINE, UpstreamConfig
from saltgate.billing.prices.kinds import known_kinds
from saltgate.billing.prices.offers import ModelKind
from saltgate.billing.prices.service import create_starter_price, note_kind
from saltgate.engine.config import EngineConfig
from saltgate.engine.errors import ModelError
from saltgate.engine.plans import kind_of
from saltgate.gateway.models.engine_settings import check_leases_hold, engine_config
from saltgate.gateway.models.sources import open_tokenizer
from saltgate.gateway.models.trials import UpstreamTrial, try_engine, try_upstream

Change = ModelChange | Callable[[ModelDefinition], ModelChange]


@dataclass(frozen=True)
class ModelEditor:
    """`write` opens a transaction for an actor. Without `engine_defaults`, engines run on Ray."""

    database: Database
    write: Callable[[str], AbstractAsyncContextManager[Transaction]]
    cipher: Cipher
    engine_defaults: EngineConfig | None

    async def create(self, actor: str, new: ModelDefinition) -> Model:
        async with self.database.read() as tx:
            model = await service.proposed_model(tx, new)
            kinds = await known_kinds(tx)
        check_kinds(model, kind := await self._check_engine(model) or model.stated_kind, kinds)
        await self._try_upstreams(model, model.upstreams, {})
        async with self.write(actor) as tx:
            await service.create_model(tx, new, self.cipher)
            if kind:
                await note_kind(tx, model.name, kind)
            await create_starter_price(tx, model.name, model.offer)
            return await reports.get_model(tx, model.name)

    async def change(self, actor: str, name: str, change: Change, *, force: bool = False) -> Model:
        """A `change` that is a function is given the definition as it is when the change is stored."""
        async with self.database.read() as tx:
            stored = await repository.get_stored(tx, name)
            model = await service.proposed_change(tx, name, await _resolved(tx, name, change))
            kinds = await known_kinds(tx)
        before = stored.definition
        assert before
        kind = await self._check_engine(model) if model.engine_spec != before.engine_spec else None
        kind = kind or model.stated_kind or kinds.get(name)
        if not force:
            check_stays_itself(before, kinds.get(name), model, kind)
        check_kinds(model, kind, kinds, before)
        if before.upstreams and not (model.upstreams or force):
            await self._check_engine_is_up(name)
        known = {_server_of(one) for one in before.upstreams}
        new = [one for one in model.upstreams if _server_of(one) not in known]
        trials = await self._try_upstreams(model, new, stored.api_keys)
        if new and not (force or (model.source and before.source)):
            await self._check_one_works(model, dict(zip(new, trials, strict=True)))
        async with self.write(actor) as tx:
            await lock_installation(tx)
            await service.change_model(tx, name, await _resolved(tx, name, change), self.cipher, force=force)
            return await reports.get_model(tx, name)

    async def delete(self, actor: str, name: str, *, force: bool = False) -> None:
        async with self.write(actor) as tx:
            await service.delete_model(tx, name, force=force)

    async def _check_engine(self, model: ModelDefinition) -> ModelKind | None:
        """Returns the kind of its engine, if it has one."""
        if not (spec := model.engine_spec):
            return None
        config = self._engine_config(spec)
        try:
            plan = await asyncio.to_thread(try_engine, config, spec.settings)
        except (ModelError, OSError) as error:
            raise InvalidInputError(f"'source' cannot be served: {error}", param="source") from error
        async with self.database.read() as tx:
            await check_leases_hold(tx, model.name, config, plan)
        return kind_of(plan)

    async def _check_engine_is_up(self, name: str) -> None:
        async with self.database.read() as tx:
            members = (await reports.get_model(tx, name)).members
        if not any(one.name == ENGINE and one.state == "up" for one in members):
            raise ConflictError(
                f"{name!r} has no engine that is up, so it would stop serving. Keep an upstream until "
                "the engine has loaded, or use force.",
                param="upstreams",
            )

    def _engine_config(self, spec: EngineSpec) -> EngineConfig:
        if self.engine_defaults is None:
            problem = "cannot be used while engines run on Ray; give the model in the server's settings."
            raise InvalidInputError.of("source", problem)
        return engine_config(spec, self.engine_defaults)

    async def _try_upstreams(
        self, model: ModelDefinition, upstreams: list[UpstreamConfig], tokens: Mapping[str, str]
    ) -> list[UpstreamTrial]:
        """Refuses a wrong key or tokenizer. A server that is merely down may be added."""
        with_keys = [
            with_stored_key(one, tokens.get(one.name), self.cipher) if one.api_key is UNSET else one
            for one in upstreams
        ]
        trials = await asyncio.gather(*map(try_upstream, with_keys))
        for upstream, trial in zip(upstreams, trials, strict=True):
            at = f"upstreams[{model.upstreams.index(upstream)}]"
            if trial.refuses_the_key and upstream.api_key is not None:
                raise InvalidInputError(
                    f"The upstream {upstream.name}: {trial.problem}.", param=f"{at}.api_key"
                )
            try:
                await asyncio.to_thread(open_tokenizer, upstream)
            except (ModelError, OSError) as error:
                raise InvalidInputError.of(f"{at}.tokenizer", f"cannot be used: {error}") from error
        return trials

    async def _check_one_works(
        self, model: ModelDefinition, trials: dict[UpstreamConfig, UpstreamTrial]
    ) -> None:
        """Refuses to put a mistyped upstream in place of the last that works."""
        async with self.database.read() as tx:
            current = await reports.get_model(tx, model.name)
        down = {one.name for one in current.members if one.state == "down"}
        serving = [one for one in model.upstreams if not one.draining]
        if current.status == "down" or any(
            not trials[one].problem if one in trials else one.name not in down for one in serving
        ):
            return
        for upstream, trial in trials.items():
            if trial.problem:
                raise ConflictError(
                    f"No member of {model.name!r} would work. {upstream.name}: {trial.problem}. "
                    "Correct that, or use force.",
                    param=f"upstreams[{model.upstreams.index(upstream)}].url",
                )


async def _resolved(tx: Transaction, name: str, change: Change) -> ModelChange:
    if isinstance(change, ModelChange):
        return change
    definition = (await repository.get_stored(tx, name)).in_force
    assert definition
    return change(definition)


def _server_of(upstream: UpstreamConfig) -> tuple[object, ...]:
    return upstream.url, upstream.model, upstream.api_key, upstream.tokenizer
