"""What a check is given, and what it reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from saltgate import migrations
from saltgate.billing.core.errors import StoreError
from saltgate.billing.core.store.installation import installation_id
from saltgate.billing.core.store.transaction import Transaction
from saltgate.gateway.config import GatewayConfig
from saltgate.gateway.store import is_unmade, run_job

if TYPE_CHECKING:
    from saltgate.gateway.server.models import ModelConfig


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
    models: Mapping[str, "ModelConfig"]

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
