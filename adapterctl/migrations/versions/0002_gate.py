"""Verdicts, and the aliases that move only on one."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

required = partial(sa.Column, nullable=False)


def upgrade() -> None:
    op.create_table(
        "suites",
        required("digest", sa.Text),
        required("name", sa.Text),
        required("archive", sa.LargeBinary),
        sa.PrimaryKeyConstraint("digest", name="pk_suites"),
    )
    protections = op.create_table(
        "protections",
        required("name", sa.Text),
        required("alias", sa.Text),
        sa.Column("suite_digest", sa.Text),
        sa.ForeignKeyConstraint(
            ["suite_digest"], ["suites.digest"], name="fk_protections_suite_digest"
        ),
        sa.PrimaryKeyConstraint("name", "alias", name="pk_protections"),
    )
    op.bulk_insert(protections, [{"name": "", "alias": alias} for alias in ("prod", "production")])
    op.create_table(
        "verdicts",
        required("id", sa.Integer),
        required("suite", sa.Text),
        required("suite_digest", sa.Text),
        required("verdict", sa.Text),
        required("report", sa.Text),
        sa.Column("adapter", sa.Text),
        required("base", sa.Text),
        required("behaviour", sa.Text),
        required("quantisation", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.PrimaryKeyConstraint("id", name="pk_verdicts"),
    )
    op.create_index("ix_verdicts_adapter", "verdicts", ["adapter"])
