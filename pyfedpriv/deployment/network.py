"""Sockets between hosts. Both ends of every connection show a certificate that the other has on file."""

import socket
import ssl
from collections.abc import Iterable
from functools import partial

from ..core.errors import ComputationError, InputError
from ..mpc.certificates import Credentials
from ..mpc.spdz.session import Route
from .config import SERVERS, Address, Deployment


def tls_context(credentials: Credentials, trusted: Iterable[Credentials], *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.set_ciphers("ECDHE+AES128+AESGCM:ECDHE+AESGCM")  # For TLS 1.2, which MP-SPDZ speaks.
    context.load_verify_locations(cadata=b"".join(other.der() for other in trusted))
    credentials.read()
    try:
        context.load_cert_chain(credentials.certificate, credentials.key, password="")
    except OSError as error:
        cause = f"is not the key of {credentials.certificate}" if credentials.key.exists() else "does not exist"
        raise InputError(
            f"{credentials.key} {cause}. Make both on this host, with `pyfedpriv mpc certificates`."
        ) from error
    return context


def holders(members: Iterable[Credentials]) -> dict[bytes, str]:
    """Who is who, by certificate."""
    names_by_certificate: dict[bytes, str] = {}
    for member in members:
        if (other := names_by_certificate.setdefault(member.der(), member.name)) != member.name:
            raise InputError(f"{member.certificate} is also {other}'s certificate. Each member needs its own.")
    return names_by_certificate


def explain(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not the one on file ({error.verify_message})"
    if isinstance(error, ssl.SSLError) and error.reason:
        return error.reason.lower().replace("_", " ")
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, EOFError):
        return "it closed the connection"
    return getattr(error, "strerror", None) or str(error) or "it closed the connection"


def keep_alive(connection: socket.socket) -> socket.socket:
    """Turn on TCP's probes, which keep routers from forgetting an idle connection, and find hosts that vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return connection


def listen(address: Address) -> socket.socket:
    try:
        family, _, _, _, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family)
    except OSError as error:
        raise ComputationError(
            f"Cannot listen on {address}: {explain(error).partition(' (while')[0]}. Free that port, or give --listen."
        ) from error


def dial_server(deployment: Deployment, number: int) -> socket.socket:
    try:
        return keep_alive(socket.create_connection(deployment.servers[number], deployment.secure.timeout))
    except OSError as error:
        where = deployment.servers[number]
        raise ConnectionError(f"server {number} cannot be reached at {where} ({explain(error)})") from error


def route_to_servers(deployment: Deployment) -> Route:
    servers = [deployment.credentials(name) for name in SERVERS]
    holders(servers)
    return Route(
        partial(dial_server, deployment),
        [credentials.certificate for credentials in servers],
        deployment.secure.timeout,
    )
