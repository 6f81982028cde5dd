"""A TCP proxy whose connections can go silent, as those of a load balancer do when its backend dies."""

import asyncio
import contextlib
import itertools
import threading

from harness.servers.base import LOOPBACK, free_port


class SilentProxy:
    """Forwards to the loopback ports in turn. A silent connection still accepts data, and neither end is closed."""

    def __init__(self, *ports):
        self._first_port, self._ports = ports[0], itertools.cycle(ports)
        self.port = free_port()
        self.connection_count = self._silent_count = 0
        self.silences_new_connections = False
        self._writers = []

    def url_for(self, url):
        return url.replace(f":{self._first_port}/", f":{self.port}/")

    def silence_open_connections(self):
        self._silent_count = self.connection_count

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listening)], daemon=True)
        self._thread.start()
        assert listening.wait(60)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self, listening):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._forward, LOOPBACK, self.port)
        listening.set()
        await self._stopping.wait()
        server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _forward(self, client_reader, client_writer):
        self.connection_count += 1
        number, starts_silent = self.connection_count, self.silences_new_connections

        def is_silent():
            return starts_silent or number <= self._silent_count

        async def copy(reader, writer):
            with contextlib.suppress(OSError):
                while data := await reader.read(65536):
                    if not is_silent():
                        writer.write(data)
            if not is_silent():
                writer.close()

        try:
            server_reader, server_writer = await asyncio.open_connection(LOOPBACK, next(self._ports))
        except OSError:
            client_writer.close()
            return
        self._writers += [client_writer, server_writer]
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(copy(client_reader, server_writer), copy(server_reader, client_writer))
