from sqlalchemy import Column, Index, Integer, LargeBinary, Table

from saltgate.billing.core.store.columns import StructColumn, metadata, table_of
from saltgate.billing.sign_up.schemas import SignUp, SignUpSettings

sign_ups = table_of(
    "sign_ups",
    SignUp,
    Column("mailbox_hash", LargeBinary, nullable=False),
    Index(None, "expires_at"),  # those to delete
    noun="sign-up",
)

sign_up_settings = Table(
    "sign_up_settings",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # there is one row
    Column("settings", StructColumn(SignUpSettings), nullable=False),
)

# Nothing links a row to a tenant or a user, so it outlives both and names neither.
trial_claims = Table("trial_claims", metadata, Column("mailbox_hash", LargeBinary, primary_key=True))
