import os
import shutil
from pathlib import Path

import psycopg
import pytest

import adapterctl
from adapterctl import DamageError, InputError, RefusedError, UsageError
from adapterctl.registry.stores import Store
from tests.support.files import WEIGHTS, contents, run_cli


def test_gc_takes_exactly_the_blobs_that_no_version_needs(registry, backend, trained):
    for seed, name in ((1, "a"), (2, "a"), (2, "b"), (3, "b")):
        registry.add(trained(seed), name)
    for reference in ("a:1", "a:2"):
        registry.rm(reference)
    assert (registry.gc(dry_run=True).blobs, registry.fsck().unused_blobs) == (1, 1)
    found = registry.gc()
    assert (found.blobs, found.bytes) == (1, (trained(1) / WEIGHTS).stat().st_size)
    assert backend.blobs().keys() == {
        *contents(trained(2)).values(),
        *contents(trained(3)).values(),
    }


def test_gc_between_a_writers_upload_and_its_commit_loses_nothing(
    registry, trained, monkeypatch, out
):
    put, collected = Store.put, []

    def put_then_collect(*arguments):
        files = put(*arguments)
        collected.append(registry.gc().blobs)
        return files

    monkeypatch.setattr(Store, "put", put_then_collect)
    registry.add(trained(1), "support")
    assert (collected, registry.fsck().passed) == ([2], True)


def test_gc_leaves_another_registrys_blobs_in_the_same_store(registry, backend, trained, tmp_path):
    registry.add(trained(1), "support")
    other = adapterctl.Registry(tmp_path / "other.db")
    other.init(backend.store)
    assert (other.gc().blobs, registry.fsck().passed) == (0, True)


@pytest.mark.parametrize("store", [None, "mount"])
def test_gc_runs_from_a_copy_of_the_database_only_once_it_claims_the_store(
    store, own, trained, tmp_path
):
    file = own.init(store and tmp_path / store).database
    own.add(trained(1), "support")
    copy = adapterctl.Registry(shutil.copy(file, f"{file}.backup"))
    own.add(trained(2), "support")
    copy.init(store and tmp_path / store)
    with pytest.raises(RefusedError, match=r"(?s)belongs to \S*registry.db, .*init --claim"):
        copy.gc()
    assert (own.gc().blobs, own.fsck().passed) == (0, True)
    copy.init(claim=True)
    with pytest.raises(RefusedError, match=r"belongs to \S*backup, "):
        own.gc()
    assert copy.gc().blobs == 1


def test_gc_spares_what_a_copy_has_added(own, trained):
    file = own.init().database
    own.add(trained(1), "support")
    copy = adapterctl.Registry(shutil.copy(file, f"{file}.staging"))
    copy.add(trained(2), "support")
    with pytest.raises(RefusedError, match=r"Another database .*\.staging"):
        own.gc()
    assert copy.fsck().passed
    own.init(claim=True)
    assert own.gc().blobs == 1


def test_gc_knows_its_own_database_under_another_address(own, trained, tmp_path):
    file = own.init(tmp_path / "store").database
    os.link(file, other := tmp_path / "same.db")
    adapterctl.Registry(other).add(trained(1), "support")
    assert (own.gc().blobs, own.show("support").version) == (0, 1)


def test_pointing_a_copy_at_the_originals_store_does_not_claim_it(own, trained, tmp_path):
    own.add(trained(1), "support")
    copy = adapterctl.Registry(shutil.copy(own.init().database, tmp_path / "registry.db"))
    copy.init(tmp_path / "home" / "blobs")
    copy.rm("support:1")
    with pytest.raises(RefusedError, match="init --claim"):
        copy.gc()
    copy.init(shutil.copytree(tmp_path / "home" / "blobs", tmp_path / "staging"), claim=True)
    assert (copy.gc().blobs, own.gc().blobs, own.fsck().passed) == (2, 0, True)


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_gc_refuses_a_copy_on_the_same_server(registry, backend, trained):
    server, _, name = backend.db.rpartition("/")
    with psycopg.connect(os.environ["ADAPTERCTL_TEST_POSTGRES"], autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
        registry.add(trained(1), "support")
        with pytest.raises(RefusedError, match=f"/{name}, and this is"):
            adapterctl.Registry(f"{server}/{name}_copy").gc()
        connection.execute(f"DROP DATABASE {name}_copy")
    assert adapterctl.Registry(f"{backend.db}?application_name=other").gc().blobs == 0


def test_gc_sweeps_only_abandoned_partial_files(own, trained, tmp_path):
    own.add(trained(1), "support")
    (incoming,) = (tmp_path / "home").rglob("incoming")
    for name in ("abandoned", "growing"):
        (incoming / name).write_text("partial")
    os.utime(incoming / "abandoned", (0, 0))
    assert (own.gc().bytes, [path.name for path in incoming.iterdir()]) == (7, ["growing"])


@pytest.mark.parametrize(("harm", "state"), [("flip_a_byte", "damaged"), ("lose", "missing")])
def test_a_harmed_blob_is_found_never_used_and_repaired(
    harm, state, registry, backend, trained, out, tmp_path, monkeypatch
):
    registry.add(trained(1), "support")
    registry.add(trained(2), "support")
    getattr(backend, harm)(contents(trained(1))[WEIGHTS])
    with pytest.raises(DamageError) as caught:  # This machine's cache still has a good copy.
        registry.fsck()
    (problem,) = caught.value.result.problems
    assert problem.startswith(f"support:1: {WEIGHTS} is {state}")
    monkeypatch.setenv("ADAPTERCTL_CACHE", str(tmp_path / "another-machine"))
    for verb in (registry.get, adapterctl.merge):
        with pytest.raises(RefusedError, match=f"{WEIGHTS} is {state}"):
            verb("support:1", out)
    assert not out.exists()
    registry.add(trained(1), "support")
    assert registry.fsck().passed
    registry.get("support:1", out)
    assert contents(out, records=False) == contents(trained(1))


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_remote_blob_is_read_from_the_cache_while_that_is_sound(
    registry, backend, trained, out, tmp_path, monkeypatch
):
    registry.add(trained(1), "support")
    monkeypatch.setenv("ADAPTERCTL_CACHE", str(cache := tmp_path / "another-machine"))
    registry.get("support", out)
    sha256 = contents(trained(1))[WEIGHTS]
    (cached,) = cache.rglob(sha256)
    cached.unlink()
    cached.write_text("damaged")
    registry.get("support", out, force=True)
    backend.lose(sha256)
    registry.get("support", out, force=True)
    assert contents(out, records=False) == contents(trained(1))


def test_fsck_finds_damaged_rows(registry, backend, trained):
    registry.add(trained(1), "support")
    backend.execute("DELETE FROM files")
    backend.execute("UPDATE names SET last_number = 0")
    with pytest.raises(DamageError, match=r"(?s)has no files.*never given out"):
        registry.fsck(quick=True)


def test_the_store_is_kept_in_the_database_and_moves_only_whole(backend, trained, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    assert adapterctl.Registry().init(first).is_new
    adapterctl.Registry().add(trained(1), "support")
    again = adapterctl.Registry(backend.db).init()
    assert (again.is_new, again.store) == (False, str(first))
    with pytest.raises(InputError, match=f"store is {first}, and {second} lacks 2 blobs"):
        adapterctl.Registry().init(second)
    first.rename(second)
    with pytest.raises(InputError, match="Check the mount"):
        adapterctl.Registry().add(trained(2), "support")
    assert not first.exists()
    adapterctl.Registry().init(second)
    assert adapterctl.Registry().fsck().blobs_checked == 2


def test_the_default_registry_moves_with_its_folder(own, trained, tmp_path, monkeypatch):
    own.add(trained(1), "support")
    monkeypatch.setenv("ADAPTERCTL_HOME", str(shutil.move(tmp_path / "home", tmp_path / "a ?#%")))
    assert (adapterctl.Registry().gc().blobs, adapterctl.Registry().fsck().blobs_checked) == (0, 2)


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_shared_database_needs_init_and_a_store_that_works(backend, monkeypatch):
    with pytest.raises(UsageError, match="--store"):
        adapterctl.Registry().init()
    done = run_cli("init", "--store", backend.store, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert (done.returncode, "The store s3://" in done.stderr) == (1, True)
    with pytest.raises(InputError, match="adapterctl init"):
        adapterctl.Registry().list()


def test_another_programs_database_is_left_alone(backend):
    if not backend.is_shared:
        Path(backend.db).parent.mkdir()
    backend.execute("CREATE TABLE orders (id INTEGER)")
    with pytest.raises(InputError, match="another program's tables"):
        adapterctl.Registry().init(backend.store)


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_passwords_never_show(backend):
    password = backend.db.split(":")[2].partition("@")[0]
    wrong = backend.db.replace(password, "hunter2")
    runs = [
        run_cli("init", "--db", backend.db, "--store", backend.store),
        run_cli("init", "--json"),
        run_cli("init", "--store", "s3://key:hunter2@adapters/x"),
        run_cli("init", "--store", "s3://adapters/x?secret=hunter2"),
        *(
            run_cli("list", "--json", env={"ADAPTERCTL_DB": address})
            for address in (
                wrong,
                wrong.replace("hunter2", "a@hunter2"),
                wrong.replace(":hunter2", "") + "?password=hunter2",
                wrong.replace("://", ":"),
                wrong.replace("postgresql", "mysql"),
                "host=127.0.0.1 password=hunter2",
            )
        ),
    ]
    assert [done.returncode for done in runs] == [0, 0, 2, 2, 1, 2, 1, 2, 2, 2]
    shown = "".join(done.stdout + done.stderr for done in runs) + repr(adapterctl.Registry())
    assert "test:***@" in shown
    assert not any(secret in shown for secret in (password, "hunter2", "Traceback"))
