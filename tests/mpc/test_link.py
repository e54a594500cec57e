"""The compiled client, against scripted TLS parties on loopback."""

import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire import answer, domain, frame, pack, read_frame, recombine, unpack

from pyfedpriv._core import Input, Link, LinkError
from pyfedpriv.mpc.certificates import Credentials

RECORDED = {
    "replicated-raw-open": Input.replicated,
    "replicated-raw-fullshares": Input.replicated,
    "semi2k-raw-open": Input.additive,
    "replicated-mask-shares": Input.mask,
    "ps-rep-triples": Input.triple,
    "spdz2k-triples": Input.triple,
}


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    own, *servers = members = [Credentials(folder, name) for name in ("C1", "P0", "P1", "P2")]
    for member in members:
        member.create(member.name)

    @contextmanager
    def start(says, *, client=1, bits=64, timeout=20, trusted=(0, 1, 2), hang_up=False):
        """Party i sends says[i]. Yields a link, and a list that gets each party's label and frames at the end."""

        def play(listener, server, data):
            frames = []
            with suppress(OSError, EOFError):
                label, connection = answer(listener.accept()[0], server.certificate, server.key)
                frames.append(label)
                with connection:
                    connection.sendall(data)
                    while not hang_up:
                        frames.append(read_frame(connection))
            return frames

        heard = []
        with ThreadPoolExecutor(3) as pool, ExitStack() as listening, ExitStack() as stack:
            listeners = [listening.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in servers]
            sockets = [stack.enter_context(socket.create_connection(one.getsockname())).fileno() for one in listeners]
            played = pool.map(play, listeners, servers, says)
            files = str(own.certificate), str(own.key), [str(servers[i].certificate) for i in trusted]
            yield Link(sockets, client, *files, bits, timeout), heard
            stack.close()
            heard += played

    return start


def words(values):
    return np.array([value % 2**64 for value in values], np.uint64)


@given(values=st.lists(st.integers(0, 2**64 - 1), max_size=40), chunk=st.integers(1, 16), replicated=st.booleans())
def test_shares_recombine_to_the_padded_values(parties, values, chunk, replicated):
    with parties([b""] * 3, client=1234) as (link, heard):
        link.upload(words(values), chunk, Input.replicated if replicated else Input.additive)
    assert [frames[0] for frames in heard] == [b"1234"] * 3
    assert {len(one) for frames in heard for one in frames[1:]} <= {8 * chunk * (1 + replicated)}
    assert recombine([b"".join(frames[1:]) for frames in heard], replicated) == values + [0] * (-len(values) % chunk)
    assert link.sent == sum(4 + len(one) for frames in heard for one in frames[1:])


def test_what_one_party_gets_is_fresh_noise(parties):
    held = []
    for _ in range(2):
        with parties([b""] * 3) as (link, heard):
            link.upload(np.zeros(20_000, np.uint64), 5000, Input.replicated)
        held += [np.frombuffer(b"".join(frames[1:]), np.uint64).reshape(-1, 2).sum(1) for frames in heard]
    assert len(np.unique(held)) == 6 * 20_000
    assert np.abs(np.unpackbits(np.array(held).view(np.uint8)).reshape(6, -1, 64).mean(1) - 0.5).max() < 0.03


@pytest.mark.parametrize("name", RECORDED)
def test_against_exchanges_recorded_from_real_parties(parties, name):
    if not (folder := os.environ.get("PYFEDPRIV_EXCHANGES")):
        pytest.skip("needs exchanges recorded from MP-SPDZ: set PYFEDPRIV_EXCHANGES")
    record, method = json.loads(Path(folder, f"{name}.json").read_text()), RECORDED[name]

    def recorded(client, *ways):
        chosen = [one for one in record["frames"] if one["client"] == client and one["dir"] in ways]
        return [[bytes.fromhex(one["hex"]) for one in chosen if one["party"] == party] for party in range(3)]

    def replay(client):
        return parties(map(b"".join, recorded(client, "recv")), client=client, bits=128 if "spdz2k" in name else 64)

    for client in (1, 2):
        values, sent = words(record["inputs"][str(client)]), recorded(client, "send-before-tls", "send")
        with replay(client) as (link, heard):
            link.check_domain()
            link.upload(values, 4, method)
            assert link.receive(1) == [1]
        ours = [list(map(frame, frames)) for frames in heard]
        if method in (Input.mask, Input.triple):
            assert ours == sent
        for exchange in [ours, sent] if method in (Input.additive, Input.replicated) else []:
            assert [list(map(len, frames)) for frames in exchange] == [list(map(len, frames)) for frames in sent]
            assert recombine([frames[1][4:] for frames in exchange], method == Input.replicated) == values.tolist()
    with replay(0) as (link, heard):
        link.check_domain()
        link.send([2, 1])
        if name.endswith("open"):
            assert link.download(4, 4).view(np.int64).tolist() == record["sum"]
        else:  # These gave the sum as shares, which must not pass for a sum in the clear.
            with pytest.raises(LinkError, match=r"different answers|another program"):
                link.download(4, 4)
        link.send([0, 0])
    assert [list(map(frame, frames)) for frames in heard] == recorded(0, "send-before-tls", "send")


@given(party=st.integers(0, 2), word=st.integers(0, 2), bit=st.integers(0, 63), triple=st.booleans())
def test_a_changed_mask_is_caught_before_anything_is_sent(parties, party, word, bit, triple):
    a, b, r = 3**80, 5**55, [7**22, 11**18, 13**17]
    parts = [[a - 3, b - 5, a * b - 7], [1, 2, 3], [2, 3, 4]] if triple else [[r[i], r[i - 1]] for i in range(3)]
    method, width, mask = (Input.triple, 16, a) if triple else (Input.pair, 8, sum(r))
    with parties([frame(pack(own, width)) for own in parts], bits=8 * width) as (link, heard):
        link.upload(words([-5]), 1, method)
    assert [unpack(frames[1], width) for frames in heard] == [[(mask + 2**64 - 5) % 256**width]] * 3

    parts[party][word % len(parts[0])] ^= 1 << bit
    with parties([frame(pack(own, width)) for own in parts], bits=8 * width) as (link, heard):
        with pytest.raises(LinkError, match="a share was changed"):
            link.upload(words([-5]), 1, method)
        assert link.sent == 0


@pytest.mark.parametrize("party", range(3))
def test_a_party_that_gives_another_answer_is_caught(parties, party):
    says = [frame(pack([1, 2])) + frame(pack([3, 4 + (i == party)])) for i in range(3)]
    with parties(says) as (link, _), pytest.raises(LinkError, match="different answers"):
        link.download(4, 2)


@pytest.mark.parametrize(
    ("odd", "saying"),
    [
        (domain(128), "server 1 does not compute on 64-bit values with 64-bit shares"),
        (b"\xff\xff\xff\xff", "server 1 sent a message of 4294967295 bytes, not 12"),
        (domain(64)[:-1], "server 1 closed the connection"),
        (b"", "server 1 closed the connection"),
    ],
)
def test_a_wrong_first_frame_is_named(parties, odd, saying):
    with parties([domain(64), odd, domain(64)], hang_up=True) as (link, _), pytest.raises(LinkError, match=saying):
        link.check_domain()


def test_a_silent_party_meets_the_deadline(parties):
    with (
        pytest.raises(LinkError, match=r"server \d did not answer within 1 s"),
        parties([domain(64), domain(64), b""], timeout=1) as (link, _),
    ):
        link.check_domain()


def test_one_party_cannot_pass_for_another(parties):
    with (
        pytest.raises(LinkError, match="server 1 did not present the certificate"),
        parties([b""] * 3, trusted=(0, 2, 1)),
    ):
        pass


def test_other_threads_run_and_ctrl_c_ends_a_wait(parties):
    def interrupt():
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with parties([b""] * 3, timeout=1000) as (link, _), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            link.receive(1)
    finally:
        signal.signal(signal.SIGINT, earlier)
