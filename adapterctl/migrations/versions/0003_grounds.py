"""What else a verdict rests on: the release that it was against, and the base's tokenizer."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("bases", sa.Column("tokenizer", sa.Text, nullable=False, server_default="{}"))
    op.add_column("verdicts", sa.Column("against", sa.Text))
    verdicts = sa.table("verdicts", *map(sa.column, ("id", "report", "against")))
    connection = op.get_bind()
    releases = [
        {"row": row, "release": release}
        for row, report in connection.execute(sa.select(verdicts.c.id, verdicts.c.report))
        if (release := json.loads(report).get("against"))
    ]
    if releases:
        update = verdicts.update().where(verdicts.c.id == sa.bindparam("row"))
        connection.execute(update.values(against=sa.bindparam("release")), releases)
