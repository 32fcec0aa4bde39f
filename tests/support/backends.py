"""A new, empty registry on each kind of back end."""

import os
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import psycopg
import sqlalchemy as sa

from tests.support.files import unavailable


@dataclass
class Backend:
    db: str
    store: str

    @property
    def is_shared(self):
        return self.db.startswith("postgresql")

    def engine(self):
        url = self.db.replace("://", "+psycopg://") if self.is_shared else f"sqlite:///{self.db}"
        return sa.create_engine(url, poolclass=sa.NullPool)

    def execute(self, statement):
        with self.engine().begin() as connection:
            found = connection.execute(sa.text(statement))
            return found.all() if found.returns_rows else None

    @property
    def system(self):
        url, _, endpoint = self.store.partition("?endpoint_url=")
        options = {"endpoint_url": endpoint, "use_listings_cache": False} if endpoint else {}
        return fsspec.url_to_fs(url, **options)

    def blobs(self):
        """Each stored object's key, by its name. It reads the store without our own code."""
        system, root = self.system
        return {name: key for key in system.find(root) if len(name := Path(key).name) == 64}

    def flip_a_byte(self, sha256):
        system, key = self.system[0], self.blobs()[sha256]
        data = bytearray(system.cat_file(key))
        data[-1] ^= 1
        system.rm_file(key)
        system.pipe_file(key, bytes(data))

    def lose(self, sha256):
        self.system[0].rm_file(self.blobs()[sha256])


def _server(variable):
    return os.environ.get(variable) or unavailable(f"{variable}, which .ci/servers.py sets")


@contextmanager
def backend(kind, folder, monkeypatch):
    """It is also the one that ADAPTERCTL_DB names, and it has not been set up."""
    if kind == "sqlite":
        monkeypatch.setenv("ADAPTERCTL_DB", db := str(folder / "registry" / "registry.db"))
        yield Backend(db, str(folder / "registry" / "blobs"))
        return
    server, s3 = _server("ADAPTERCTL_TEST_POSTGRES"), urlsplit(_server("ADAPTERCTL_TEST_S3"))
    name = f"test_{uuid.uuid4().hex}"
    db = f"{server.rpartition('/')[0]}/{name}"
    for variable, value in {
        "ADAPTERCTL_DB": db,
        "AWS_ACCESS_KEY_ID": s3.username,
        "AWS_SECRET_ACCESS_KEY": s3.password,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(variable, value)
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    yield Backend(db, f"s3://adapters/{name}?endpoint_url=http://{s3.hostname}:{s3.port}")
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
