"""What another gateway had, in Saltgate's terms. A `source_id` is the same in every export."""

from msgspec import Struct

from saltgate.billing.accounts.schemas import NewKey, NewTenant
from saltgate.billing.costs.schemas import TokenCosts
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.prices.schemas import Rates


class ImportedModel(Struct, frozen=True):
    """`costs` are by member. They and the `rates` are in USD."""

    definition: ModelDefinition
    rates: Rates | None
    costs: dict[str, TokenCosts]


class ImportedKey(Struct, frozen=True):
    label: str
    secret_sha256: str
    hint: str
    key: NewKey


class ImportedTenant(Struct, frozen=True):
    label: str
    source_id: str
    tenant: NewTenant
    is_suspended: bool
    keys: list[ImportedKey]


class Plan(Struct, frozen=True):
    """What an import adds. A tenant that has an id in `tenant_ids`, by its `source_id`, only gets keys."""

    models: list[ImportedModel] = []
    tenants: list[ImportedTenant] = []
    tenant_ids: dict[str, str] = {}
