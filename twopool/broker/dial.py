"""Opening the socket to a broker, over TCP or TLS."""

import asyncio
import socket
import ssl
import threading
from concurrent.futures import Future

from yarl import URL

from twopool.broker.tls import verifying_context

CONNECT_TIMEOUT = 5

_Dialled = tuple[socket.socket, ssl.SSLContext | None]


async def dial(url: URL) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    # Names and certificates need a thread. Handlers that hang may have filled the loop's own.
    result: Future[_Dialled] = Future()
    threading.Thread(target=_connect, args=(url, result), name="twopool dial", daemon=True).start()
    sock, context = await asyncio.wrap_future(result)
    host = url.host if context else None
    return await asyncio.open_connection(sock=sock, ssl=context, server_hostname=host)


def open_socket(url: URL) -> _Dialled:
    """It blocks. The caller starts TLS, if there is a context."""
    context = None if url.scheme == "amqp" else verifying_context(url)
    return socket.create_connection((url.host, url.port or 0), CONNECT_TIMEOUT), context


def _connect(url: URL, result: Future[_Dialled]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(open_socket(url))
        except Exception as error:
            result.set_exception(error)
