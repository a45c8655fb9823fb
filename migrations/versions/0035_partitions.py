"""Usage records in partitions on PostgreSQL, the sums that let one be dropped, and what commits wait with.

The old table becomes the first partition, with its rows, indexes and foreign keys. Its range is all ids,
which needs no check, so nothing here reads a record. A worker gives it an end later.
"""

import sqlalchemy as sa
from alembic import op

from saltgate.migrations.ddl import TIME, keys, required

revision = "0035"
down_revision = "0034"

# Commits queue behind a wait for a lock, so each wait is short. A failure releases the locks before it.
_LOCK = """
DO $$
DECLARE usual text := current_setting('lock_timeout');
BEGIN
    LOCK usage_records IN SHARE UPDATE EXCLUSIVE MODE;  -- waits for a vacuum, and holds up no query
    PERFORM set_config('lock_timeout', '100ms', true);
    LOOP
        BEGIN
            LOCK tenants, usage_records, api_keys, prices IN ACCESS EXCLUSIVE MODE;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            PERFORM pg_sleep(1);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', usual, true);
END $$
"""
_PARTITION = """
ALTER TABLE usage_records RENAME TO usage_records_first;
ALTER INDEX pk_usage_records RENAME TO usage_records_first_pkey;
ALTER INDEX ix_usage_records_tenant_id_id RENAME TO usage_records_first_tenant_id_id_idx;
ALTER INDEX ix_usage_records_tenant_id_end_user_id RENAME TO usage_records_first_tenant_id_end_user_id_idx;
CREATE TABLE usage_records (
    LIKE usage_records_first INCLUDING DEFAULTS,
    CONSTRAINT pk_usage_records PRIMARY KEY (id),
    CONSTRAINT fk_usage_records_tenant_id FOREIGN KEY (tenant_id) REFERENCES tenants (id),
    CONSTRAINT fk_usage_records_key_id FOREIGN KEY (key_id) REFERENCES api_keys (id),
    CONSTRAINT fk_usage_records_price_id FOREIGN KEY (price_id) REFERENCES prices (id)
) PARTITION BY RANGE (id);
CREATE INDEX ix_usage_records_tenant_id_id ON usage_records (tenant_id, id);
CREATE INDEX ix_usage_records_tenant_id_end_user_id ON usage_records (tenant_id, end_user, id)
    WHERE end_user IS NOT NULL;
ALTER TABLE usage_records ATTACH PARTITION usage_records_first FOR VALUES FROM (MINVALUE) TO (MAXVALUE);
CREATE TABLE usage_records_default PARTITION OF usage_records DEFAULT
"""
_KEEP_GRANTS = """
DO $$
DECLARE statement text;
BEGIN
    FOR statement IN
        SELECT 'GRANT ' || privilege_type || ' ON usage_records TO '
            || CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
        FROM pg_class, aclexplode(relacl) WHERE oid = 'usage_records_first'::regclass
    LOOP
        EXECUTE statement;
    END LOOP;
END $$
"""
# A restore into a database that was migrated finds the sequence and the function there.
_COMMIT_WAIT = "CREATE SEQUENCE IF NOT EXISTS commit_wait; GRANT UPDATE ON SEQUENCE commit_wait TO PUBLIC"
_FORGET_SUMS = """
CREATE OR REPLACE FUNCTION forget_partition_sums() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM summed_partitions WHERE name = TG_TABLE_NAME;
    RETURN NULL;
END $$
"""


def upgrade() -> None:
    text = sa.Text()
    op.create_table(
        "summed_partitions",
        *required(name=text, admitted_before=TIME, summed_to=text, later_ids=sa.JSON()),
        *required(is_finished=sa.Boolean()),
        *keys("summed_partitions", ("name",)),
    )
    line = [
        *required(partition_name=text, tenant_id=text, start=TIME, billing_epoch=sa.Integer(), key_id=text),
        *required(model=text, tier=text, price_id=text, meter=text, ttl=text, member=text),
    ]
    op.create_table(
        "partition_sums",
        *line,
        *required(quantity=sa.BigInteger()),
        *keys("partition_sums", tuple(column.name for column in line)),
    )
    if op.get_bind().dialect.name == "postgresql":
        for statements in (_COMMIT_WAIT, _FORGET_SUMS, _LOCK, _PARTITION, _KEEP_GRANTS):
            op.get_bind().exec_driver_sql(statements)
