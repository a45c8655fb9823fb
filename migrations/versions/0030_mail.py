"""Mails, the tokens of their links, and whether the servers send any."""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, index, keys, required

revision = "0030"
down_revision = "0029"

TEXT = sa.Text()


def upgrade() -> None:
    op.add_column(
        "installation", sa.Column("sends_mail", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("installation", sa.Column("public_url", TEXT))
    op.create_table(
        "mails",
        *required(id=TEXT, kind=TEXT, recipient=TEXT, subject=TEXT, status=TEXT, occasion=TEXT),
        *required(letter=sa.JSON(), created_at=TIME, expires_at=TIME),
        *(sa.Column(name, TEXT) for name in ("tenant_id", "error", "link_purpose", "link_subject")),
        sa.Column("sent_at", TIME),
        sa.UniqueConstraint("occasion", "recipient", name="uq_mails_occasion_recipient"),
        *keys("mails", tenant_id="tenants"),
    )
    index("mails", "tenant_id", "id")
    index("mails", "recipient", "created_at")
    index("mails", "link_subject")
    op.create_table(
        "mail_tokens",
        *required(token_hash=sa.LargeBinary(), mail_id=TEXT),
        *keys("mail_tokens", ("token_hash",), mail_id="mails"),
    )
    index("mail_tokens", "mail_id")
