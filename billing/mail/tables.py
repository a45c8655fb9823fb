from sqlalchemy import Column, ForeignKey, Index, LargeBinary, Table, Text, UniqueConstraint

from saltgate.billing.accounts.tables import tenants
from saltgate.billing.core.store.columns import StructColumn, metadata, table_of
from saltgate.billing.mail.schemas import Letter, Mail

mails = table_of(
    "mails",
    Mail,
    Column("tenant_id", ForeignKey(tenants.c.id)),
    Column("letter", StructColumn(Letter), nullable=False),
    Column("occasion", Text, nullable=False),
    Column("link_subject", Text),  # null once the link has ended
    UniqueConstraint("occasion", "recipient"),  # so that all workers together queue it once
    Index(None, "tenant_id", "id"),  # one tenant's
    Index(None, "recipient", "created_at"),  # how many an address has had lately
    Index(None, "link_subject"),  # the links to end
    noun="mail",
)

mail_tokens = Table(
    "mail_tokens",
    metadata,
    Column("token_hash", LargeBinary, primary_key=True),
    Column("mail_id", ForeignKey(mails.c.id), nullable=False),
    Index(None, "mail_id"),  # those of a mail that is deleted
)
