"""One-time codes, OpenID providers, and how each session began."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0034"
down_revision = "0033"

TEXT = sa.Text()


def upgrade() -> None:
    op.add_column("sessions", sa.Column("method", TEXT, nullable=False, server_default="password"))
    op.add_column("sessions", sa.Column("second_step", TEXT))
    op.add_column("sessions", sa.Column("last_used_at", TIME))
    op.create_table(
        "sign_in_rules",
        *required(place=TEXT, requires_codes=sa.Boolean(), requires_provider=sa.Boolean()),
        *keys("sign_in_rules", ("place",)),
    )
    _add_codes()
    _add_providers()


def _add_codes() -> None:
    op.create_table(
        "pending_sign_ins",
        *required(id=TEXT, user_id=TEXT, method=TEXT, expires_at=TIME, secret_hash=sa.LargeBinary()),
        *keys("pending_sign_ins", user_id="users"),
        sa.UniqueConstraint("secret_hash", name="uq_pending_sign_ins_secret_hash"),
    )
    op.create_table(
        "authenticators",
        *required(id=TEXT, user_id=TEXT, encrypted_secret=TEXT, last_step=sa.Integer(), created_at=TIME),
        *keys("authenticators", user_id="users"),
        sa.UniqueConstraint("user_id", name="uq_authenticators_user_id"),
    )
    op.create_table(
        "recovery_codes",
        *required(user_id=TEXT, code_hash=sa.LargeBinary()),
        *keys("recovery_codes", ("user_id", "code_hash"), user_id="users"),
    )


def _add_providers() -> None:
    op.create_table(
        "sign_in_providers",
        *required(id=TEXT, issuer=TEXT, client_id=TEXT, encrypted_secret=TEXT),
        *required(scopes=sa.JSON(), role_claim=TEXT, roles=sa.JSON()),
        sa.Column("tenant_id", TEXT),
        sa.Column("default_role", TEXT),
        sa.Column("tested_at", TIME),
        *keys("sign_in_providers", tenant_id="tenants"),
        sa.UniqueConstraint("tenant_id", name="uq_sign_in_providers_tenant_id"),
    )
    op.create_table(
        "sign_in_domains",
        *required(id=TEXT, provider_id=TEXT, name=TEXT, txt_name=TEXT, txt_value=TEXT),
        sa.Column("confirmed_at", TIME),
        *keys("sign_in_domains", provider_id="sign_in_providers"),
        sa.UniqueConstraint("provider_id", "name", name="uq_sign_in_domains_provider_id_name"),
    )
    index("sign_in_domains", "name")
    op.create_table(
        "identities",
        *required(id=TEXT, user_id=TEXT, provider_id=TEXT, subject=TEXT),
        *keys("identities", user_id="users", provider_id="sign_in_providers"),
        sa.UniqueConstraint("user_id", name="uq_identities_user_id"),
        sa.UniqueConstraint("provider_id", "subject", name="uq_identities_provider_id_subject"),
    )
