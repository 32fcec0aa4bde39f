"""tests/stored/registry has a populated registry of each schema revision."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import adapterctl
from adapterctl import InputError, migrations
from adapterctl.registry.tables import metadata
from tests.support.files import ROOT, read_json, run_cli

STORED = ROOT / "tests" / "stored" / "registry"


def rows_of(engine):
    (schema := sa.MetaData()).reflect(engine)
    with engine.connect() as connection:
        return {
            table.name: [
                dict(row)
                for row in connection.execute(
                    table.select().order_by(*table.primary_key)
                ).mappings()
            ]
            for table in schema.sorted_tables
            if table.name != migrations.VERSION_TABLE
        }


def restore(revision, backend):
    """The stored registry, in this back end and still at its own revision."""
    if not backend.is_shared:
        shutil.copytree(STORED / revision, Path(backend.db).parent)
        return
    system, root = backend.system
    system.makedirs(root, exist_ok=True)
    system.put(f"{STORED / revision / 'blobs'}/", f"{root}/", recursive=True)
    source = sa.create_engine(f"sqlite:///file:{STORED / revision}/registry.db?mode=ro&uri=true")
    with backend.engine().begin() as connection:
        migrations.upgrade(connection, revision)
        for name, rows in rows_of(source).items():
            table = sa.Table(name, sa.MetaData(), autoload_with=connection)
            if name == "protections":
                connection.execute(table.delete())
            connection.execute(table.insert(), rows)
            if "id" in table.c:
                connection.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
    backend.execute(f"UPDATE settings SET value = '{backend.store}' WHERE key = 'store'")


def within(old, new):
    """Whether a later release says all that an earlier one did."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def test_the_revisions_make_exactly_the_models(registry, backend):
    registry.list()
    with backend.engine().connect() as connection:
        context = MigrationContext.configure(
            connection, opts={"version_table": migrations.VERSION_TABLE}
        )
        assert compare_metadata(context, metadata) == []
    scripts = ScriptDirectory(str(ROOT / "adapterctl" / "migrations"))
    assert [script.revision for script in scripts.walk_revisions()][::-1] == migrations.REVISIONS


@pytest.mark.parametrize("revision", migrations.REVISIONS)
def test_a_stored_registry_upgrades_whole(revision, backend, trained, out):
    restore(revision, backend)
    before, registry = rows_of(backend.engine()), adapterctl.Registry()
    assert all(before.values()), "every table must have rows to lose"
    if backend.is_shared and revision != migrations.HEAD:
        with pytest.raises(InputError, match="adapterctl db upgrade"):
            registry.list()
        assert registry.upgrade().previous == revision
    said = read_json(STORED / f"{revision}.json")
    for reference, details in said["show"].items():
        assert within(details, dataclasses.asdict(registry.show(reference)))
        assert (
            adapterctl.inspect(registry.get(reference, out, force=True).output).digest
            == details["digest"]
        )
    assert within(said["log"], list(map(dataclasses.asdict, registry.log())))
    assert within(before, rows_of(backend.engine()))
    if backend.is_shared:
        with pytest.raises(adapterctl.RefusedError, match="does not say which database"):
            registry.gc()
    else:
        registry.gc()
    assert registry.fsck().passed
    assert registry.rollback("support@live").version == 1
    assert registry.add(trained(99), "support").version == 4
    with pytest.raises(adapterctl.InconclusiveError):
        registry.promote("support", "prod")


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_a_pass_outlives_an_upgrade_and_its_backup_deletes_nothing(backend):
    restore("0002", backend)
    assert adapterctl.Registry().promote("support:1", "canary").version == 1
    with pytest.raises(adapterctl.InconclusiveError, match="no verdict"):
        adapterctl.Registry().promote("support:2", "canary")
    with pytest.raises(adapterctl.RefusedError, match="init --claim"):
        adapterctl.Registry(f"{backend.db}.0002.backup").gc()


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_sqlite_backs_itself_up_and_a_failed_upgrade_changes_nothing(backend, monkeypatch):
    restore("0001", backend)
    before, upgrade = rows_of(backend.engine()), migrations.upgrade

    def fail_at_the_end(connection):
        upgrade(connection)
        connection.exec_driver_sql("SELECT * FROM absent")

    with monkeypatch.context() as patch:
        patch.setattr(migrations, "upgrade", fail_at_the_end)
        with pytest.raises(InputError, match="absent"):
            adapterctl.Registry().list()
    assert rows_of(backend.engine()) == before
    assert "from 0001 to" in run_cli("db", "upgrade").stdout
    assert rows_of(sa.create_engine(f"sqlite:///{backend.db}.0001.backup")) == before


def test_a_newer_schema_is_refused(registry, backend, trained):
    registry.add(trained(1), "support")
    backend.execute(f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'")
    for verb in (
        adapterctl.Registry().list,
        adapterctl.Registry().upgrade,
        lambda: registry.rm("support:1"),
    ):
        with pytest.raises(InputError, match=r"(?s)schema 9999.*Upgrade adapterctl"):
            verb()
