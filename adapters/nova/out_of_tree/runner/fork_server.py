"""Imports Nova once, and then forks a process for each socket that the worker sends.

The forked processes run the out-of-tree filters and weighers. Importing Nova takes seconds, and a fork takes
milliseconds. The fork server itself runs no out-of-tree code and opens no database connection, so it cannot hang and is
safe to fork.
"""

from __future__ import annotations

import functools
import gc
import logging
import os
import select
import signal
import socket
import traceback
import warnings
from collections.abc import Callable

from .channel import WorkerConnection, describe_error


def serve(control_fd: int, config_files: list[str]) -> None:
    control = socket.socket(fileno=control_fd)
    _start_watchdog(control)
    channel = WorkerConnection(control)
    try:
        answer_calls = _import_nova(config_files)
    except BaseException as error:
        channel.send(error=describe_error(error))
        return
    # Let the kernel reap the children. Nothing needs their exit status, because the worker watches their sockets.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channel.send(result=None)

    def run_child(fd: int) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.set_inheritable(fd, False)
        channel.close()
        answer_calls(WorkerConnection(socket.socket(fileno=fd)))

    while fds := socket.recv_fds(control, 1, maxfds=1)[1]:
        _fork(functools.partial(run_child, fds[0]))
        os.close(fds[0])


def _import_nova(config_files: list[str]) -> Callable[[WorkerConnection], None]:
    # Nova's libraries would print their deprecations on every command.
    warnings.simplefilter("ignore")
    logging.getLogger().addHandler(logging.NullHandler())
    from nova import config, objects
    from sqlalchemy import orm

    objects.register_all()
    config.parse_args(["nova-scheduler", *(f"--config-file={file}" for file in config_files)])
    from .calls import answer_calls

    # Configure SQLAlchemy's mappers here, so that no forked process has to repeat that work. Without `gc.freeze`, a
    # forked process's first garbage collection would copy all the memory that it shares with this process.
    orm.configure_mappers()
    gc.freeze()
    return answer_calls


def _start_watchdog(control: socket.socket) -> None:
    """Fork a process that kills this process group when the worker's end of the socket closes.

    If the worker is killed, all of its processes therefore end, even one that hangs in a filter or weigher.
    """

    def watch() -> None:
        poll = select.poll()
        poll.register(control, select.POLLHUP)
        poll.poll()
        os.killpg(0, signal.SIGKILL)

    _fork(watch)


def _fork(target: Callable[[], None]) -> None:
    if os.fork():
        return
    try:
        target()
    except ConnectionError:
        pass  # The worker has closed the socket.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
