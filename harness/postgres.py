"""A real PostgreSQL server on loopback, with its files in a temporary folder."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from harness.cluster import alive, eventually, free_port


def programs():
    """The folder of conda-forge's or Debian's server, or None."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return Path(found).parent if found else None


class Postgres:
    def __init__(self, host="127.0.0.1"):
        """With the address of a Docker network's bridge, it serves that network's containers."""
        self._host = host
        self.port, self._numbers = free_port(), itertools.count()
        self._folder = tempfile.TemporaryDirectory()
        self._options = {"cwd": self._folder.name, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            shutil.chown(self._folder.name, "nobody")
            self._options["user"] = "nobody"
        flags = ["--username=test", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([programs() / "initdb", *flags, "data"], check=True, **self._options)
        with Path(self._folder.name, "data", "pg_hba.conf").open("a") as rules:
            print("host all all samenet trust", file=rules)
        self.start()

    def start(self):
        flags = ["-D", "data", "-h", self._host, "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen([programs() / "postgres", *flags], **self._options)
        eventually(self._answers)

    def crash(self):
        """Without a checkpoint, so that the next start recovers from the log."""
        if self._process.poll() is None:
            children = psutil.Process(self._process.pid).children()
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(60)
            eventually(lambda: not any(map(alive, children)))

    def new_database(self):
        """Its URL."""
        name = f"test{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.crash()
        self._folder.cleanup()

    def _url(self, name):
        return f"postgresql://test@{self._host}:{self.port}/{name}"

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL has exited"
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
