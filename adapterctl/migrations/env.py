"""What Alembic runs. `adapterctl.migrations.upgrade` hands it the connection."""

from alembic import context

from adapterctl.migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
