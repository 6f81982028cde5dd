"""Private database servers."""

import itertools
import os
import pwd
import signal
from pathlib import Path

import psycopg
import pymysql

from harness.servers.base import LOOPBACK, Process, Server, find_conda_program, find_program, free_port, is_listening

MAX_CONNECTIONS = 500

_database_numbers = itertools.count(1)


class MariaDB(Server):
    def __init__(self, *, durable=False):
        self._server = find_program("mariadbd", "mariadb-server", ["/usr/sbin", "/usr/libexec"])
        self._installer = find_program("mariadb-install-db", "mariadb-server")
        self.client, self.dumper = (find_program(name, "mariadb-client") for name in ("mariadb", "mariadb-dump"))
        super().__init__(durable=durable)

    def new_database(self, name=None):
        """Create an empty database and return its SQLAlchemy URL."""
        name = name or f"test_{next(_database_numbers)}"
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE `{name}`")
        return f"mysql+pymysql://root@{LOOPBACK}:{self.port}/{name}"

    def _connect(self):
        return pymysql.connect(host=LOOPBACK, port=self.port, user="root", ssl_disabled=True)

    def _options(self):
        # A starting server deletes every temporary table in its tmpdir, so servers must not share one.
        options = [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            f"--tmpdir={self.folder}",
            "--skip-name-resolve",
        ]
        if not self.durable:
            options += [
                "--innodb-flush-log-at-trx-commit=2",
                "--innodb-flush-method=nosync",
                "--innodb-doublewrite=0",
                "--innodb-buffer-pool-size=512M",
                "--debug-no-sync",
            ]
        return options

    def _initialize(self):
        self._run([self._installer, *self._options(), "--auth-root-authentication-method=normal", "--skip-test-db"])

    def _launch(self):
        command = [
            self._server,
            *self._options(),
            *(["--user=root"] if os.geteuid() == 0 else []),
            f"--bind-address={LOOPBACK}",
            f"--port={self.port}",
            "--socket=socket",
            f"--max-connections={MAX_CONNECTIONS}",
            # This is Debian's default, a collation that ignores case and trailing spaces.
            "--character-set-server=utf8mb4",
            "--collation-server=utf8mb4_general_ci",
        ]
        return Process(command, self.folder / "log", cwd=self.folder, env=self._environment())

    def _environment(self):
        return os.environ

    def _is_ready(self):
        try:
            self._connect().close()
        except pymysql.OperationalError:
            return False
        return True


class MySQL(MariaDB):
    """MySQL from a conda environment, with its own default collation and authentication."""

    def __init__(self, environment):
        programs = (find_conda_program(environment, f"bin/{name}") for name in ("mysqld", "mysql", "mysqldump"))
        self._server, self.client, self.dumper = programs
        Server.__init__(self)

    def _options(self):
        return [
            "--no-defaults",
            f"--datadir={self.folder / 'data'}",
            f"--tmpdir={self.folder}",
            *(["--user=root"] if os.geteuid() == 0 else []),
            "--innodb-flush-log-at-trx-commit=2",
            "--innodb-flush-method=nosync",
            "--innodb-doublewrite=0",
            "--skip-log-bin",
            "--performance-schema=0",
        ]

    def _initialize(self):
        self._run([self._server, *self._options(), "--initialize-insecure"])

    def _launch(self):
        listening = [f"--bind-address={LOOPBACK}", f"--port={self.port}", "--socket=socket", "--mysqlx=0"]
        command = [self._server, *self._options(), *listening, f"--max-connections={MAX_CONNECTIONS}"]
        return Process(command, self.folder / "log", cwd=self.folder)


class PostgreSQL(Server):
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, *, durable=False):
        newest_first = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
        self._server = find_program("postgres", "postgresql", newest_first)
        self._installer = find_program("initdb", "postgresql", newest_first)
        super().__init__(durable=durable)
        self._account = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def new_database(self, name=None):
        """Create an empty database and return its SQLAlchemy URL."""
        name = name or f"test_{next(_database_numbers)}"
        with self._connect() as connection:
            connection.execute(f'CREATE DATABASE "{name}"')
        return f"postgresql+psycopg://postgres@{LOOPBACK}:{self.port}/{name}"

    def close(self):
        if self._process is not None:
            self._process.stop(signal.SIGQUIT)  # This is as quick as SIGKILL, and frees the shared memory.
            self._process = None
        super().close()

    def _connect(self):
        return psycopg.connect(host=LOOPBACK, port=self.port, user="postgres", dbname="postgres", autocommit=True)

    def _initialize(self):
        if self._account:
            os.chown(self.folder, self._account["user"], self._account["group"])
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self._run([self._installer, "--pgdata=data", *options], **self._account)

    def _launch(self):
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": MAX_CONNECTIONS,
        }
        if not self.durable:
            # A killed server would leave its shared memory files behind in /dev/shm.
            settings |= {"fsync": "off", "full_page_writes": "off", "dynamic_shared_memory_type": "mmap"}
        # A killed server's lock file can name a process id that is in use again, or not yet reaped.
        (self.folder / "data" / "postmaster.pid").unlink(missing_ok=True)
        command = [self._server, "-D", "data", *(f"--{name}={value}" for name, value in settings.items())]
        return Process(command, self.folder / "log", cwd=self.folder, **self._account)

    def _is_ready(self):
        try:
            self._connect().close()
        except psycopg.OperationalError:
            return False
        return True


class PgBouncer(PostgreSQL):
    """PostgreSQL behind PgBouncer in transaction mode. `new_database` returns a URL that leads through PgBouncer."""

    def __init__(self):
        self._pooler_program = find_program("pgbouncer", "pgbouncer", ["/usr/sbin"])
        super().__init__()
        self._pooler_port, self._pooler = free_port(), None

    def new_database(self, name=None):
        return super().new_database(name).replace(f":{self.port}/", f":{self._pooler_port}/")

    def close(self):
        if self._pooler is not None:
            self._pooler.kill()
            self._pooler = None
        super().close()

    def _initialize(self):
        super()._initialize()
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": self._pooler_port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "max_client_conn": MAX_CONNECTIONS,
            # A client's next transaction then runs on another server connection whenever there is one.
            "server_round_robin": 1,
            # Each test has a database of its own, whose connections must not pile up.
            "server_idle_timeout": 5,
            "server_login_retry": 1,
        }
        lines = ["[databases]", f"* = host={LOOPBACK} port={self.port} user=postgres", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        command = [self._pooler_program, *(["--user=nobody"] if self._account else []), "pgbouncer.ini"]
        self._pooler = Process(command, self.folder / "pgbouncer.log", cwd=self.folder)
        self._pooler.wait_until(lambda: is_listening(self._pooler_port))
