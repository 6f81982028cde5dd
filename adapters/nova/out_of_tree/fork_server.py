"""Starts the runner (the program in `runner/`) with the Python interpreter that the cloud's Nova is installed in.

The runner imports Nova once, and forks the processes in which the out-of-tree filter and weigher classes run.
"""

import functools
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from shardsched.adapters.nova.out_of_tree.connection import CallFailed, Connection
from shardsched.model.out_of_tree import OutOfTreeSettings

_MAIN = Path(__file__).with_name("runner") / "main.py"
# Importing Nova takes a few seconds, and far longer on a controller that starts all of its services at once.
_START_SECONDS = 120.0
# The timeout for a fork, and for importing the out-of-tree classes. `[out_of_tree] timeout` does not apply to either.
LOAD_SECONDS = 30.0
_STDERR = 2


class ForkServer:
    """Starts a runner on first use, and restarts it if it has died.

    The runner ends when this object is garbage collected.
    """

    def __init__(self, settings: OutOfTreeSettings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._runner: _Runner | None = None

    def fork(self) -> tuple[Connection, int]:
        """Return a connection to a new process, and the id of that process. Raises CallFailed."""
        ours, theirs = socket.socketpair()
        connection = Connection(ours)
        try:
            with theirs, self._lock:
                runner = self._live_runner()
                with suppress(OSError):  # If the runner has just died, the read below reports that.
                    # The runner forks for each socket that it receives. The one byte only carries the descriptor.
                    socket.send_fds(runner.control, [b"f"], [theirs.fileno()])
            return connection, connection.read_result(LOAD_SECONDS)
        except CallFailed:
            connection.close()
            raise

    def start_unless_alive(self) -> None:
        """Start the runner unless it is already running. Raises CallFailed."""
        with self._lock:
            self._live_runner()

    def _live_runner(self) -> "_Runner":
        if not (self._runner and self._runner.is_alive):
            self._runner = _Runner(self._settings)
        return self._runner


@functools.lru_cache(maxsize=1)
def fork_server_for(settings: OutOfTreeSettings) -> ForkServer:
    """Return the fork server. All shards and profiles in this process share it, so that Nova is imported only once."""
    return ForkServer(settings)


class _Runner:
    def __init__(self, settings: OutOfTreeSettings) -> None:
        python = settings.python or sys.executable
        self.control, theirs = socket.socketpair()
        command = [python, str(_MAIN), str(theirs.fileno()), *settings.config_files]
        try:
            # Standard output goes to standard error, so that what a class prints does not mix with a command's output.
            # The new session stops Ctrl-C from reaching the runner.
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            self.control.close()
            raise CallFailed("", f"cannot run {python}: {error.strerror}; check [out_of_tree] python") from None
        stop = weakref.finalize(self, _stop, self._process, self.control)
        try:
            Connection(self.control).read_result(_START_SECONDS)
        except CallFailed as error:
            stop()
            remedy = "set [out_of_tree] python to the Python that runs nova-scheduler"
            raise CallFailed("", f"{python} cannot load Nova and its configuration ({error}); {remedy}") from None

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    """Stop the runner. When the socket closes, the runner's watchdog process kills the runner's process group."""
    control.close()
    process.kill()
    process.wait()
