"""Manages a private server's folder, ports and processes."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"

# These are below the kernel's ephemeral ports, so that no outgoing connection can take a stopped server's port.
_PORTS = range(20000, 32768)
_reservations = []


class NotInstalled(Exception):
    """A server's program is missing. The message says what to install."""


class ServerFailed(Exception):
    """A server did not start. The message ends with its log."""


def free_port():
    """Return a free loopback TCP port that no other caller, in any process, is given while this process lives."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        # Binding the UDP port of the same number reserves the port until this process exits.
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((LOOPBACK, port))
            with socket.socket() as probe:
                probe.bind((LOOPBACK, port))
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return port
    raise ServerFailed("found no free port")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def find_program(name, package, folders=()):
    """Find a program in `folders` or else on PATH. Debian keeps servers' programs off a normal user's PATH."""
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", os.defpath)]))
    if found is None:
        raise NotInstalled(f"{name} is not installed; on Debian or Ubuntu: sudo apt-get install {package}")
    return found


def find_conda_program(environment, path):
    """Find a program in a conda environment, and never another version of it on PATH."""
    if not (program := Path(environment, path)).exists():
        raise NotInstalled(f"{program} does not exist; `tools/test -e other_servers` installs it")
    return str(program.absolute())


class Process:
    """A background program that logs to a file and does not outlive this process, even if that is killed."""

    def __init__(self, command, log, **popen_options):
        self.log = Path(log)
        self._name = Path(command[0]).name
        with self.log.open("ab") as output:
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **popen_options
            )
        self.pid = self._child.pid
        # The guard kills the program when its input closes, which happens however this process exits.
        self._guard = subprocess.Popen(
            ["sh", "-c", f"read -r _; kill -s KILL -- -{self.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self):
        return self._child.poll() is None

    def wait_until(self, ready, timeout=90):
        deadline = time.monotonic() + timeout
        while not ready():
            if not self.running:
                raise self._failure(f"exited with status {self._child.returncode}")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready after {timeout} s")
            time.sleep(0.05)

    def stop(self, stop_signal=signal.SIGTERM, timeout=30):
        """Signal the program to stop, wait for it, and then kill any of its processes that remain."""
        processes = self._process_tree()
        self._child.send_signal(stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(timeout)
        self._kill_all(processes + self._process_tree())

    def kill(self):
        self._kill_all(self._process_tree())

    def send_signal(self, number):
        for member in self._process_tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def _process_tree(self):
        """Return the program's process and its descendants, some of which leave its process group."""
        if self.running:
            with contextlib.suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.pid)
                return [leader, *leader.children(recursive=True)]
        return []

    def _kill_all(self, processes):
        for member in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self._guard.stdin.close()
        self._guard.wait()
        self._child.wait()
        while any(map(_is_alive, processes)):
            time.sleep(0.01)

    def _failure(self, what):
        return ServerFailed(f"{self._name} {what}. Its log ends:\n{self.log.read_text(errors='replace')[-4000:]}")


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """A server that keeps its port and its data from one `start` to the next, until `close` or the end of `with`.

    `durable=True` keeps the server's own settings for flushing to disk, as a benchmark must. Without it the data
    still survives `kill`, though not a crash of the machine.
    """

    stop_signal = signal.SIGTERM

    def __init__(self, *, durable=False):
        self.durable = durable
        self.port = free_port()
        self.folder = None
        self._temporary = None
        self._process = None

    def start(self):
        """Start the server unless it is running, and return once it accepts connections."""
        if self._process is not None:
            return
        try:
            if self._temporary is None:
                self._temporary = tempfile.TemporaryDirectory(prefix=f"shardsched-{type(self).__name__.lower()}-")
                self.folder = Path(self._temporary.name)
                self._initialize()
            self._process = self._launch()
            self._process.wait_until(self._is_ready)
        except BaseException:
            self.close()
            raise

    def stop(self):
        """Shut the server down gracefully."""
        if self._process is not None:
            self._process.stop(self.stop_signal)
            self._process = None

    def kill(self):
        """Kill the server, as in a crash."""
        if self._process is not None:
            self._process.kill()
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Pause the server during the block. The kernel still accepts connections and data for it."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """Kill the server and delete its data."""
        self.kill()
        if self._temporary is not None:
            self._temporary.cleanup()
            self._temporary = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.close()

    def _run(self, command, **options):
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False, **options)
        if done.returncode != 0:
            raise ServerFailed(f"{command[0]} exited with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _initialize(self):
        raise NotImplementedError

    def _launch(self):
        raise NotImplementedError

    def _is_ready(self):
        raise NotImplementedError
