"""Puts TLS in front of a server on loopback."""

import asyncio
import contextlib
import ssl
import subprocess
import threading

from harness.servers.base import LOOPBACK


def make_certificate(folder, name):
    """Write a self-signed certificate for the host name, and return the paths of the certificate and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@contextlib.contextmanager
def tls_proxy(port, certificate, key):
    """Yield a port that forwards to `port`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(LOOPBACK, port)
        await asyncio.gather(copy(client_reader, server_writer), copy(server_reader, client_writer))

    with asyncio.Runner() as runner:
        server, stopping = runner.run(asyncio.start_server(forward, LOOPBACK, 0, ssl=context)), asyncio.Event()
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_until_complete, args=[stopping.wait()])
        thread.start()
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()
            server.close()
