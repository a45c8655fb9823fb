"""The demo's prices, plans and tenants, and how each tenant's programs behave."""

from dataclasses import dataclass

from msgspec.structs import replace

from saltgate.billing.accounts.contract_schemas import NewCommitment, NewFixedCharge
from saltgate.billing.accounts.discount_bands import DiscountBand
from saltgate.billing.accounts.limits import TenantLimits
from saltgate.billing.accounts.plans import NewPlan
from saltgate.billing.accounts.schemas import NewTenant
from saltgate.billing.accounts.settings import BillingSettingsChange, PartyChange
from saltgate.billing.core.amounts import Amount
from saltgate.billing.costs.schemas import NewCost, TokenCosts
from saltgate.billing.models.schemas import ModelDefinition
from saltgate.billing.models.upstreams import ENGINE, UpstreamConfig
from saltgate.billing.prices.schemas import Rates
from saltgate.gateway.config import DEFAULT_MODEL


@dataclass(frozen=True)
class DemoModel:
    name: str
    input_rate: str
    output_rate: str
    prefill_tokens_per_ms: float
    token_ms: float

    def rates(self, percent: int = 100) -> Rates:
        def share(rate: str, of_input: int = 100) -> Amount:
            return Amount(rate).per_million(percent * of_input * 100)

        writes = {ttl: share(self.input_rate, ratio) for ttl, ratio in _WRITE_PERCENTS.items()}
        return Rates(share(self.input_rate), share(self.output_rate), share(self.input_rate, 10), writes)


@dataclass(frozen=True)
class Program:
    """A tenant's application. Its conversations begin with `shared_tokens`, and it caches them for `ttl`."""

    key_name: str
    model: DemoModel
    conversations_a_day: int
    shared_tokens: int
    turns: int
    turn_tokens: int
    output_tokens: int
    pause_seconds: int
    ttl: str | None


@dataclass(frozen=True)
class Customer:
    """A demo tenant with its applications. It pays each invoice after `pays_after_days`, or never."""

    tenant: NewTenant
    programs: list[Program]
    plan: NewPlan | None = None
    pays_after_days: int | None = 6
    commitment: NewCommitment | None = None
    fixed_charges: tuple[NewFixedCharge, ...] = ()


def _tenant(trade: str, **terms: object) -> NewTenant:
    email = f"billing@{trade.lower().replace(' ', '-')}.example"
    return replace(NewTenant(f"Demo {trade}", email=email, address="A synthetic tenant"), **terms)


_WRITE_PERCENTS = {"5m": 125, "30m": 125, "1h": 200, "12h": 250}

# The small one has the default model's name, so that the playground works when the demo is served.
SMALL = DemoModel(DEFAULT_MODEL, "1", "4", 90, 9)
LARGE = DemoModel("demo/large", "12", "48", 35, 24)
MODELS = SMALL, LARGE

# The demo only names these members. A server puts its own models in their place when it starts.
OVERFLOW = UpstreamConfig("http://overflow.invalid/v1", LARGE.name, name="overflow")
DEFINITIONS = {
    SMALL.name: ModelDefinition(SMALL.name, SMALL.name),
    LARGE.name: ModelDefinition(LARGE.name, LARGE.name, upstreams=[OVERFLOW]),
}
COSTS = [
    NewCost(SMALL.name, ENGINE, per_hour=Amount("0.02"), note="A synthetic machine"),
    NewCost(LARGE.name, ENGINE, per_hour=Amount("0.25"), note="A synthetic machine"),
    NewCost(
        LARGE.name, OVERFLOW.name, TokenCosts(Amount(9), Amount(30), Amount(1)), note="A synthetic supplier"
    ),
]

SETTINGS = BillingSettingsChange(
    seller=PartyChange("Saltgate demo", "A synthetic seller", "billing@seller.example"),
    invoice_prefix="DEMO-",
    credit_note_prefix="DEMO-CN-",
    tax_name="VAT",
    days_to_pay=14,
    note="Synthetic data. This is not a real invoice, and nothing is owed.",
)

_TEAM = NewPlan(
    "Demo Team",
    monthly_fee=Amount(49),
    included_credit=Amount(20),
    limits=TenantLimits(requests_per_minute=600),
)
_SCALE = NewPlan(
    "Demo Scale",
    monthly_fee=Amount(199),
    discount_percent=Amount(10),
    discount_bands=[DiscountBand(Amount(100), Amount(15)), DiscountBand(Amount(500), Amount(20))],
    limits=TenantLimits(concurrent_requests=64, weight=3),
)

CUSTOMERS = [
    Customer(
        _tenant("Code Agent", credit_limit=Amount(5000)),
        [
            Program("production", LARGE, 9, 9000, 9, 1400, 520, 50, "5m"),
            Program("nightly tests", SMALL, 4, 6000, 3, 700, 200, 20, "5m"),
        ],
        _SCALE,
        commitment=NewCommitment(Amount(3000), 12),
        fixed_charges=(
            NewFixedCharge("Synthetic set-up", Amount(250)),
            NewFixedCharge("Synthetic dedicated machine", Amount(90), "recurring", quantity=2),
        ),
    ),
    Customer(
        _tenant("Helpdesk", limits=TenantLimits(monthly_budget=Amount(400))),
        [
            Program("chat widget", SMALL, 18, 7000, 3, 160, 180, 110, "1h"),
            Program("escalations", LARGE, 6, 7000, 3, 500, 420, 400, "5m"),
        ],
        _TEAM,
    ),
    Customer(
        _tenant("Legal Search", currency="EUR", tax_percent=Amount(19)),
        [Program("research", LARGE, 5, 22_000, 3, 300, 650, 900, "5m")],
        pays_after_days=12,
        commitment=NewCommitment(Amount(400), 2),
    ),
    Customer(
        _tenant("Tutor", billing="prepaid", low_balance=Amount(25)),
        [Program("lessons", SMALL, 8, 12_000, 4, 220, 300, 240, "12h")],
    ),
    Customer(_tenant("Translator"), [Program("documents", LARGE, 22, 0, 1, 2400, 2100, 0, None)], _TEAM),
    Customer(
        _tenant("Analytics"),
        [Program("reports", LARGE, 4, 16_000, 2, 2500, 900, 1500, "1h")],
        pays_after_days=None,
    ),
]
