"""MP-SPDZ's client protocol in plain Python: the reference for the compiled client."""

import ssl
import struct


def read_exactly(connection, count):
    data = b""
    while len(data) < count:
        if not (piece := connection.recv(count - len(data))):
            raise EOFError("stream truncated")
        data += piece
    return data


def read_frame(connection):
    return read_exactly(connection, struct.unpack("<I", read_exactly(connection, 4))[0])


def frame(payload):
    return struct.pack("<I", len(payload)) + payload


def pack(values, width=8):
    return b"".join((value % 256**width).to_bytes(width, "little") for value in values)


def unpack(payload, width=8):
    return [int.from_bytes(payload[at : at + width], "little") for at in range(0, len(payload), width)]


def domain(share_bits):
    return frame(struct.pack("<3i", ord("R"), share_bits, 64))


def recombine(payloads, replicated):
    """The values behind what a client sent to the three parties."""
    words = list(map(unpack, payloads))
    if replicated:
        assert [own[1::2] for own in words] == [words[party - 1][0::2] for party in range(3)]
        words = [own[0::2] for own in words]
    return [sum(parts) % 2**64 for parts in zip(*words, strict=True)]


def answer(connection, certificate, key):
    """Greet a client as a party does. Returns its label and the TLS socket."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.load_cert_chain(certificate, key)
    label = read_frame(connection)
    return label, context.wrap_socket(connection, server_side=True)


def call(connection, label, own=None):
    """Greet a party as a client does, whatever its certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if own:
        context.load_cert_chain(own.certificate, own.key)
    connection.sendall(frame(label))
    return context.wrap_socket(connection)
