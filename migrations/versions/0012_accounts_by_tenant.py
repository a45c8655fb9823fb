"""An email address may have an account with the operator and with each tenant."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    # The audit log's name for a tenant's user has the tenant's id after it.
    op.execute(
        "UPDATE users SET link_made_by = link_made_by || '/' || tenant_id WHERE EXISTS ("
        "SELECT 1 FROM users AS maker "
        "WHERE 'user:' || maker.email = users.link_made_by AND maker.tenant_id = users.tenant_id)"
    )
    # SQLite changes a constraint by making the table anew, which rows that refer to it would prevent.
    op.execute("CREATE TABLE kept_sessions AS SELECT * FROM sessions")
    op.execute("DELETE FROM sessions")
    with op.batch_alter_table("users") as users:
        users.drop_constraint("uq_users_email", type_="unique")
        users.create_unique_constraint("uq_users_email_tenant_id", ["email", "tenant_id"])
    op.execute("INSERT INTO sessions SELECT * FROM kept_sessions")
    op.execute("DROP TABLE kept_sessions")
