"""A private Galera cluster in which every server accepts writes."""

import contextlib
import os
import shutil
from pathlib import Path

import pymysql

from harness.servers.base import LOOPBACK, NotInstalled, free_port
from harness.servers.sql import MariaDB

_PROVIDERS = [Path(folder, "galera", "libgalera_smm.so") for folder in ("/usr/lib", "/usr/lib64")]

# Galera's own state transfer methods listen on every address. Here each member starts from a copy of the same empty
# data and catches up from the donor's cache, so this script only signals that the transfer is complete.
_HANDSHAKE = """#!/bin/sh
for argument; do
    case $previous in --role) role=$argument ;; --gtid) state=$argument ;; esac
    previous=$argument
done
if [ "$role" = joiner ]; then
    echo "ready 127.0.0.1"
    until [ -s '{note}' ]; do sleep 0.1; done
    cat '{note}' && rm '{note}'
else
    echo "$state 0" > '{note}'
    echo continue
    echo "done $state"
fi
"""


class _Member(MariaDB):
    def __init__(self, provider, first_member=None):
        super().__init__()
        self._provider, self._first_member = provider, first_member
        self._group_port, self._catch_up_port = free_port(), free_port()

    def status(self, name):
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute("SHOW GLOBAL STATUS WHERE Variable_name = %s", (name,))
            return cursor.fetchone()[1]

    def _initialize(self):
        if self._first_member:
            shutil.copytree(self._first_member.folder / "blank", self.folder / "data")
        else:
            self._run([self._installer, *super()._options(), "--auth-root-authentication-method=normal"])
            # Running the server once writes the cluster's UUID into the data.
            self._process = self._launch()
            self._process.wait_until(self._is_ready)
            self.stop()
            shutil.copytree(self.folder / "data", self.folder / "blank")
        script = self.folder / "wsrep_sst_shared"
        script.write_text(_HANDSHAKE.format(note=(self._first_member or self).folder / "state"))
        script.chmod(0o755)

    def _environment(self):
        return os.environ | {"PATH": os.pathsep.join([str(self.folder), os.environ.get("PATH", os.defpath)])}

    def _options(self):
        group = {
            "gmcast.listen_addr": f"tcp://{LOOPBACK}:{self._group_port}",
            "ist.recv_addr": f"{LOOPBACK}:{self._catch_up_port}",
            "ist.recv_bind": f"{LOOPBACK}:{self._catch_up_port}",
            "gcache.size": "16M",
            # These timeouts keep a member that is short of CPU time from being evicted.
            "evs.suspect_timeout": "PT30S",
            "evs.inactive_timeout": "PT60S",
            "evs.install_timeout": "PT45S",
        }
        peer = f"{LOOPBACK}:{self._first_member._group_port}" if self._first_member else ""
        return [
            *super()._options(),
            "--binlog-format=ROW",
            "--innodb-autoinc-lock-mode=2",
            "--wsrep-on=ON",
            f"--wsrep-provider={self._provider}",
            f"--wsrep-provider-options={';'.join(f'{name}={value}' for name, value in group.items())}",
            f"--wsrep-cluster-address=gcomm://{peer}",
            f"--wsrep-node-address={LOOPBACK}:{self._group_port}",
            f"--wsrep-node-name=member-{self.port}",
            "--wsrep-sst-method=shared",
        ]

    def _is_ready(self):
        try:
            return self.status("wsrep_local_state_comment") == "Synced"
        except pymysql.OperationalError:
            return False


class Galera(contextlib.ExitStack):
    def __init__(self, size=3):
        super().__init__()
        provider = next(filter(Path.exists, _PROVIDERS), None)
        if provider is None:
            raise NotInstalled("Galera is not installed; on Debian or Ubuntu: sudo apt-get install galera-4")
        first_member = _Member(provider)
        self.members = [first_member, *(_Member(provider, first_member) for _ in range(size - 1))]

    def __enter__(self):
        with contextlib.ExitStack() as started:
            for member in self.members:
                started.enter_context(member)
            self.push(started.pop_all())
        return self

    def new_database(self):
        """Create an empty database and return its SQLAlchemy URL on each member."""
        first = self.members[0]
        url = first.new_database()
        return [url.replace(f":{first.port}/", f":{member.port}/") for member in self.members]

    def counts(self, name):
        """Return one of Galera's counters, such as `wsrep_local_commits`, from each member."""
        return [int(member.status(name)) for member in self.members]
