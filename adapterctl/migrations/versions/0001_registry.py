"""Names, versions, bases, aliases, results and the history."""

from functools import partial

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

required = partial(sa.Column, nullable=False)


def upgrade() -> None:
    op.create_table(
        "bases",
        required("key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("repository", sa.Text),
        sa.Column("revision", sa.Text),
        sa.Column("path", sa.Text),
        required("behaviour", sa.Text),
        required("config", sa.Text),
        required("hashes", sa.Text),
        required("tensors", sa.Text),
        sa.PrimaryKeyConstraint("key", name="pk_bases"),
    )
    op.create_index("ix_bases_fingerprint", "bases", ["fingerprint"])
    op.create_table(
        "events",
        required("id", sa.Integer),
        sa.Column("name", sa.Text),
        sa.Column("number", sa.Integer),
        required("action", sa.Text),
        required("details", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.PrimaryKeyConstraint("id", name="pk_events"),
    )
    op.create_index("ix_events_name", "events", ["name"])
    op.create_table(
        "names",
        required("name", sa.Text),
        required("last_number", sa.Integer),
        sa.PrimaryKeyConstraint("name", name="pk_names"),
    )
    op.create_table(
        "results",
        required("id", sa.Integer),
        required("key", sa.Text),
        required("task", sa.Text),
        required("source", sa.Text),
        required("imported", sa.Boolean),
        sa.Column("items", sa.Integer),
        sa.Column("scores", sa.LargeBinary),
        sa.Column("adapter", sa.Text),
        required("base", sa.Text),
        required("behaviour", sa.Text),
        required("quantisation", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.PrimaryKeyConstraint("id", name="pk_results"),
        sa.UniqueConstraint("key", name="uq_results_key"),
    )
    op.create_index("ix_results_adapter", "results", ["adapter", "task"])
    op.create_table(
        "settings",
        required("key", sa.Text),
        required("value", sa.Text),
        sa.PrimaryKeyConstraint("key", name="pk_settings"),
    )
    op.create_table(
        "metrics",
        required("result_id", sa.Integer),
        required("name", sa.Text),
        required("value", sa.Double),
        sa.ForeignKeyConstraint(
            ["result_id"], ["results.id"], name="fk_metrics_result_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("result_id", "name", name="pk_metrics"),
    )
    op.create_table(
        "versions",
        required("id", sa.Integer),
        required("name", sa.Text),
        required("number", sa.Integer),
        required("digest", sa.Text),
        required("base_key", sa.Text),
        required("training", sa.Text),
        required("quantisation", sa.Text),
        required("method", sa.Text),
        sa.Column("task", sa.Text),
        sa.Column("rank", sa.Integer),
        sa.Column("alpha", sa.Double),
        required("targets", sa.Text),
        required("parameters", sa.BigInteger),
        required("parents", sa.Text),
        sa.Column("origin", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.ForeignKeyConstraint(["base_key"], ["bases.key"], name="fk_versions_base_key"),
        sa.ForeignKeyConstraint(["name"], ["names.name"], name="fk_versions_name"),
        sa.PrimaryKeyConstraint("id", name="pk_versions"),
        sa.UniqueConstraint("name", "number", name="uq_versions_name"),
    )
    op.create_index("ix_versions_base_key", "versions", ["base_key"])
    op.create_index("ix_versions_digest", "versions", ["digest"])
    op.create_table(
        "aliases",
        required("name", sa.Text),
        required("alias", sa.Text),
        required("version_id", sa.Integer),
        sa.ForeignKeyConstraint(["name"], ["names.name"], name="fk_aliases_name"),
        sa.ForeignKeyConstraint(["version_id"], ["versions.id"], name="fk_aliases_version_id"),
        sa.PrimaryKeyConstraint("name", "alias", name="pk_aliases"),
    )
    op.create_index("ix_aliases_version_id", "aliases", ["version_id"])
    op.create_table(
        "earlier_holders",
        required("id", sa.Integer),
        required("name", sa.Text),
        required("alias", sa.Text),
        required("version_id", sa.Integer),
        sa.ForeignKeyConstraint(
            ["version_id"],
            ["versions.id"],
            name="fk_earlier_holders_version_id",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("id", name="pk_earlier_holders"),
    )
    op.create_index("ix_earlier_holders_name", "earlier_holders", ["name", "alias"])
    op.create_index("ix_earlier_holders_version_id", "earlier_holders", ["version_id"])
    op.create_table(
        "exports",
        required("id", sa.Integer),
        required("version_id", sa.Integer),
        required("command", sa.Text),
        required("destination", sa.Text),
        required("receipt", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.ForeignKeyConstraint(
            ["version_id"], ["versions.id"], name="fk_exports_version_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_exports"),
    )
    op.create_index("ix_exports_version_id", "exports", ["version_id"])
    op.create_table(
        "files",
        required("version_id", sa.Integer),
        required("name", sa.Text),
        required("sha256", sa.Text),
        required("size", sa.BigInteger),
        sa.ForeignKeyConstraint(
            ["version_id"], ["versions.id"], name="fk_files_version_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("version_id", "name", name="pk_files"),
    )
    op.create_index("ix_files_sha256", "files", ["sha256"])
    op.create_table(
        "notes",
        required("id", sa.Integer),
        required("version_id", sa.Integer),
        required("text", sa.Text),
        required("author", sa.Text),
        required("time", sa.DateTime),
        sa.ForeignKeyConstraint(
            ["version_id"], ["versions.id"], name="fk_notes_version_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="pk_notes"),
    )
    op.create_index("ix_notes_version_id", "notes", ["version_id"])
    op.create_table(
        "sizes",
        required("version_id", sa.Integer),
        required("norms", sa.LargeBinary),
        sa.ForeignKeyConstraint(
            ["version_id"], ["versions.id"], name="fk_sizes_version_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("version_id", name="pk_sizes"),
    )
    op.create_table(
        "tags",
        required("version_id", sa.Integer),
        required("key", sa.Text),
        required("value", sa.Text),
        sa.ForeignKeyConstraint(
            ["version_id"], ["versions.id"], name="fk_tags_version_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("version_id", "key", name="pk_tags"),
    )
    op.create_index("ix_tags_key", "tags", ["key"])
    _make_events_append_only()


def _make_events_append_only() -> None:
    if op.get_bind().dialect.name == "sqlite":
        for change in ("UPDATE", "DELETE"):
            op.execute(
                f"CREATE TRIGGER events_no_{change.lower()} BEFORE {change} ON events "
                "BEGIN SELECT RAISE(ABORT, 'the history is append-only'); END"
            )
        return
    op.execute(
        "CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RAISE EXCEPTION 'the history is append-only'; END $$"
    )
    op.execute(
        "CREATE TRIGGER events_no_change BEFORE UPDATE OR DELETE OR TRUNCATE ON events "
        "EXECUTE FUNCTION refuse_change()"
    )
