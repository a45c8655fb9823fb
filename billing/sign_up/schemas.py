from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from saltgate.billing.core.amounts import Amount
from saltgate.billing.core.fields import Label, Paragraph

MOST_PLANS = 10

Decided = Literal["waiting", "approved", "declined"]
Status = Literal["unverified", Decided]


class SignUpSettings(Struct, frozen=True):
    """What a tenant that signs up gets. It picks among `plan_ids`, and without any it has no plan.

    `trial_credit` is a promotion, which ends after `trial_days`.
    """

    currency: str = "USD"
    plan_ids: list[str] = []
    trial_credit: Amount | None = None
    trial_days: int = 30


class SignUpSettingsChange(Struct, frozen=True, forbid_unknown_fields=True):
    """A change to the settings of sign-up. A field that is left out stays as it is."""

    currency: Label | UnsetType = UNSET
    plan_ids: Annotated[list[Label], Meta(max_length=MOST_PLANS)] | UnsetType = UNSET
    trial_credit: Amount | UnsetType | None = UNSET
    trial_days: Annotated[int, Meta(ge=1, le=365)] | UnsetType = UNSET


class Application(Struct, frozen=True, forbid_unknown_fields=True):
    """What an applicant says once its address is verified. `name` is to be its tenant's."""

    name: Label
    plan_id: str | None = None
    purpose: Paragraph | None = None


class SignUp(Struct, frozen=True):
    """A sign-up that has no tenant yet. It is deleted when it gets one, and at `expires_at`."""

    id: str
    email: str
    status: Status
    created_at: datetime
    expires_at: datetime
    name: str | None = None
    plan_id: str | None = None
    purpose: str | None = None


class Refusal(Struct, frozen=True, forbid_unknown_fields=True):
    """A decision against an applicant, who is sent the `reason`."""

    reason: Paragraph | None = None
