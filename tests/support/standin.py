"""A party that follows mean.mpc, for machines without MP-SPDZ. It has no security: all parties can work out the masks.

`install` lays it out like an installation. The same tests run on the real one where MP_SPDZ_HOME is set.
"""

import random
import socket
import sys
import time
from pathlib import Path

from wire import answer, domain, frame, pack, read_frame, unpack

STOP, ADD, RECALL, OPEN = range(4)
ADDITIVE, REPLICATED, MASK, PAIR, TRIPLE = range(5)
PS_REPLICATED, SPDZ = 2, 3


def install(home, binaries):
    (home / "compile.py").touch()
    for name in binaries:
        (home / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" "$@"\n')
        (home / name).chmod(0o755)
    return home


def refuse(condition, reason):
    """As in MP-SPDZ, only party 0 prints, unless -OF is a dot."""
    if condition:
        prints = sys.argv[2] == "0" or ("-OF", ".") in zip(sys.argv, sys.argv[1:], strict=False)
        sys.exit(f"refused: {reason}" if prints else "Crash requested by program")


def dial(port):
    while (connection := socket.socket()).connect_ex(("127.0.0.1", port)):
        connection.close()
        time.sleep(0.02)
    return connection


class Party:
    def __init__(self, number, name):
        self.arguments, port = list(map(int, name.split("-")[1:])), int(Path("Programs/Public-Input", name).read_text())
        self.protocol, self.method, self.chunk, self.chunks, self.fewest, self.keeps, self.pooled = self.arguments
        self.number, self.width, self.random = number, 16 if self.protocol == SPDZ else 8, random.Random(0)
        if self.protocol == SPDZ and not (key := Path(f"Player-Data/3-Z64,64-64/Player-MAC-Keys-P{number}")).exists():
            key.parent.mkdir(exist_ok=True)
            key.write_bytes(random.randbytes(16))  # As MP-SPDZ does, which reuses a key that it finds.
        ports = [int(line.split(":")[1]) for line in Path("hosts").read_text().split()]
        listener = socket.create_server(("127.0.0.1", ports[number]))
        self.peers = {peer: dial(ports[peer]) for peer in range(number)}
        for connection in self.peers.values():
            connection.sendall(frame(bytes([number]) + name.encode()))
        while len(self.peers) < 2:
            connection = listener.accept()[0]
            if (hello := read_frame(connection))[1:] != name.encode():
                sys.exit("program differs between parties")
            self.peers[hello[0]] = connection
        self.listener = socket.create_server(("127.0.0.1", port + number))

    def admit(self, expected):
        keys = [f"Player-Data/P{self.number}.{suffix}" for suffix in ("pem", "key")]
        label, client = answer(self.listener.accept()[0], *keys)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        refuse(int(label) != expected, "a client connected out of turn")
        client.sendall(domain(8 * self.width) + frame(pack([3, *self.arguments])))
        return client

    def shares_of(self, value):
        first, second = self.random.getrandbits(128), self.random.getrandbits(128)
        return first, second, value - first - second

    def receive(self, client):
        """Our share of each value, and the previous party's where we hold it."""
        own, previous = self.number, self.number - 1
        if self.method in (ADDITIVE, REPLICATED):
            words = unpack(read_frame(client))
            return list(zip(words[::2], words[1::2], strict=True)) if self.method else [(word, 0) for word in words]
        masks, sent = [], []
        for _ in range(self.chunk):
            a, b = self.random.getrandbits(128), self.random.getrandbits(128)
            masks.append(mask := self.shares_of(a))
            checks = {MASK: [], PAIR: [mask[previous]], TRIPLE: [self.shares_of(b)[own], self.shares_of(a * b)[own]]}
            sent += [mask[own], *checks[self.method]]
        client.sendall(frame(pack(sent, self.width)))
        pairs = zip(unpack(read_frame(client), self.width), masks, strict=True)
        return [(word * (own == 0) - mask[own], word * (own == 1) - mask[previous]) for word, mask in pairs]

    def reveal(self, shares):
        payload = pack(word for share in shares for word in share)
        parts = {self.number: unpack(payload)}
        for peer, connection in sorted(self.peers.items()):
            if peer > self.number:
                connection.sendall(frame(payload))
            parts[peer] = unpack(read_frame(connection))
            if peer < self.number:
                connection.sendall(frame(payload))
        if self.protocol == PS_REPLICATED and any(parts[i][::2] != parts[(i + 1) % 3][1::2] for i in range(3)):
            sys.exit("check hash mismatch")
        return [sum(words) for words in zip(*(part[::2] for part in parts.values()), strict=True)]

    def run(self):
        controller, inputs, kept = self.admit(0), {}, {}
        while True:
            command, number, chunks, ticket, slot = unpack(read_frame(controller))
            if command == STOP:
                return
            if self.pooled:
                refuse(number < self.fewest, f"a mean needs at least {self.fewest} clients")
                for _ in range(chunks):
                    controller.sendall(frame(pack(self.reveal(self.receive(controller)))))
                continue
            if command == OPEN:
                refuse(len(inputs) < self.fewest, f"a mean needs at least {self.fewest} clients")
                for pieces in zip(*inputs.values(), strict=True):
                    total = [map(sum, zip(*shares, strict=True)) for shares in zip(*pieces, strict=True)]
                    controller.sendall(frame(pack(self.reveal(total))))
                inputs = {}
                continue
            refuse(number <= max(inputs, default=0), "a client cannot count twice")
            refuse(any(len(other) != chunks for other in inputs.values()), "the vectors differ in length")
            if command == ADD:
                with self.admit(number) as client:
                    refuse(
                        unpack(read_frame(client)) != [ticket, chunks], "a client brought the input of another round"
                    )
                    kept[slot] = [self.receive(client) for _ in range(chunks)]
                    client.sendall(frame(pack([ticket])))
            inputs[number] = kept[slot]
            controller.sendall(frame(pack([len(inputs)])))


if __name__ == "__main__":
    Party(int(sys.argv[2]), sys.argv[-1]).run()
