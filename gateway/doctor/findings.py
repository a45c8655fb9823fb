"""What a check is given, and what it reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from saltgate import migrations
from saltgate.billing.core.clock import system_clock
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models.repository import all_models
from saltgate.billing.models.schemas import ModelDefinition, StoredModel
from saltgate.engine.config import EngineConfig
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.store import is_unmade, run_job


class Finding(NamedTuple):
    """One line of the report. A problem's `text` ends with what to do; a warning does not stop serving."""

    level: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str


@dataclass
class Setup:
    """What `saltgate serve` would run with."""

    host: str
    port: int
    config: GatewayConfig
    engines: Mapping[str, EngineConfig]

    @cached_property
    def stored_models(self) -> dict[str, StoredModel]:
        """Those in the database that this server would serve."""
        stored = run_job(self.config.database_url, all_models) if self.is_migrated else {}
        return {
            name: one
            for name, one in stored.items()
            if one.definition
            and not one.definition.is_retired(system_clock())
            and name not in self.config.models
        }

    @property
    def models(self) -> dict[str, ModelDefinition]:
        stored = {name: one.definition for name, one in self.stored_models.items() if one.definition}
        return {**self.config.models, **stored}

    @cached_property
    def stored(self) -> tuple[str, str] | None:
        """The database's revision and installation id, unless it is empty or its own check has failed."""

        async def read(tx: Transaction) -> tuple[str, str] | None:
            revision = await migrations.revision_of(tx)
            return (revision, await installation_id(tx)) if revision else None

        try:
            url = self.config.database_url
            return None if is_unmade(url) else run_job(url, read)
        except StoreError:
            return None

    @property
    def is_migrated(self) -> bool:
        return self.stored is not None and self.stored[0] == migrations.revisions()[0]


Check = Callable[[Setup], Iterable[Finding]]
