"""An iWARP adapter and its port mapper as they appear on the wire. It fails where they would give up.

The rules are those of Linux's irdma/cm.c and cxgb4/cm.c, and of rdma-core's iwpmd.

  card.py connect irdma|cxgb4|cxgb4-rev1 ADDRESS PORT   prints "established" or "rejected DATA"
  card.py listen irdma|cxgb4 ADDRESS PORT accept|reject [MAPPER]
      MAPPER: "moves" the listener, is "slow" to say so, "loses" a request, "rejects" or "drops" all
  card.py ask ADDRESS PORT...                           prints the mapper's answer for each port
  card.py garble ADDRESS                                sends the mapper five bad datagrams
"""

import os
import socket
import struct
import sys
import threading
import time

MAPPER_PORT = 3935
REQUEST, ACCEPT, ACK, REJECT = range(4)
CRC, REJECTED, ENHANCED = 0x40, 0x20, 0x10
PEER_TO_PEER = RTR_WRITE = 0x8000
RTR_READ, DEPTH = 0x4000, 0x3FFF
WRITE, READ_REQUEST, READ_RESPONSE = range(3)


def family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_field(address):
    """iwpmd does not clear the bytes behind an IPv4 address."""
    return socket.inet_pton(family(address), address).ljust(16, b"\xa5")


def ask(address, port):
    """The port to connect to, or None for a rejection. The kernel waits 10 s for it."""
    with socket.socket(family(address), socket.SOCK_DGRAM) as mapper:
        version, handle, field = 6 if ":" in address else 4, os.urandom(8), address_field(address)
        request = struct.pack(">BBHHH8s", version, 0, 50001, port, 50000, handle) + 3 * field
        mapper.settimeout(10)
        mapper.sendto(request, (address, MAPPER_PORT))
        answer, sender = mapper.recvfrom(100)
        size = 16 if version == 6 else 4
        assert len(answer) == 48 and answer[0] & 0xCF == version and answer[6:16] == request[6:16], answer
        assert answer[16 : 16 + size] == answer[32 : 32 + size] == field[:size], answer
        if answer[0] >> 4 == REJECT:
            return None
        assert answer[0] >> 4 == ACCEPT, answer
        mapper.sendto(bytes([ACK << 4 | version]) + answer[1:], sender)
        return int.from_bytes(answer[4:6], "big")


def serve_as_mapper(mapper, manner, port, mapped_port):
    answered, accepts = set(), set()
    while True:
        message, sender = mapper.recvfrom(100)
        kind, version, handle = message[0] >> 4, message[0] & 0xF, message[8:16]
        if kind == ACK and message[1:] in accepts:
            print("acknowledged")
        if kind != REQUEST or handle in answered or manner == "drops":
            continue
        assert len(message) == 64 and message[4:6] == port.to_bytes(2, "big"), message
        if manner != "rejects":
            assert message[2:4] == message[6:8] and message[16:32] == message[48:], message
            assert message[16:32].startswith(socket.inet_pton(mapper.family, sender[0])), message
        answered.add(handle)
        if manner == "loses" and len(answered) == 1:
            continue
        time.sleep(0.1 if manner == "slow" else 0)
        rest = bytes(3) + mapped_port.to_bytes(2, "big") + message[6:48]
        accepts.add(rest)
        mapper.sendto(bytes([(REJECT if manner == "rejects" else ACCEPT) << 4 | version]) + rest, sender)


def crc32c(data):
    value = 0xFFFFFFFF
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return struct.pack("<I", value ^ 0xFFFFFFFF)


def send_frame(stream, segment):
    frame = struct.pack(">H", len(segment)) + segment
    stream.sendall(frame + crc32c(frame))


def receive_frame(stream):
    frame = stream.recv(2, socket.MSG_WAITALL)
    frame += stream.recv(int.from_bytes(frame, "big") + 4, socket.MSG_WAITALL)
    assert frame[-4:] == crc32c(frame[:-4]), frame
    return frame[3] & 0xF, frame[2:-4]


def receive_setup(stream, key):
    """irdma takes the frame from one packet, and cxgb4 allows nothing behind it."""
    frame = stream.recv(1024)
    assert frame[:16] == key and len(frame) == 20 + int.from_bytes(frame[18:20], "big"), frame
    assert not frame[16] & 0x80, "markers"
    return frame[16], frame[17], frame[20:]


def connect(driver, address, port):
    stream = socket.create_connection((address, ask(address, int(port)) or int(port)), 60)
    stream.settimeout(None)
    offered = RTR_READ | (RTR_WRITE if driver == "irdma" else 0)
    terms = b"" if driver == "cxgb4-rev1" else struct.pack(">HH", PEER_TO_PEER | 1, offered | 1)
    stream.sendall(b"MPA ID Req Frame" + struct.pack(">BBH", CRC | ENHANCED * bool(terms), 1 + bool(terms), len(terms)) + terms)
    flags, revision, data = receive_setup(stream, b"MPA ID Rep Frame")
    assert revision == 1 + bool(terms)
    reads = True
    if terms:
        (ird, ord_), data = struct.unpack(">HH", data[:4]), data[4:]
        # irdma checks the terms before it looks whether this is a rejection.
        if driver == "irdma" or not flags & REJECTED:
            reads = bool(ord_ & RTR_READ)
            assert ird & PEER_TO_PEER and ord_ & offered, "no ready-to-receive message"
            assert ird & DEPTH or not reads, "an empty READ, but no room for it"
            assert ord_ & DEPTH <= 1, "more READs than we serve"
            assert driver == "irdma" or not ord_ & RTR_WRITE, "RTR mismatch"
    if flags & REJECTED:
        return print("rejected", data.decode())
    if reads:
        send_frame(stream, struct.pack(">BBIIII IQIIQ", 0x41, 0x40 | READ_REQUEST, 0, 1, 1, 0, 1, 1, 0, 1, 1))
        assert receive_frame(stream) == (READ_RESPONSE, struct.pack(">BBIQ", 0xC1, 0x40 | READ_RESPONSE, 1, 1))
    else:
        send_frame(stream, struct.pack(">BBIQ", 0xC1, 0x40 | WRITE, 0x1234, 0))
    print("established")


def listen(driver, address, port, decision, manner=None):
    is_moved = manner in ("moves", "slow", "loses")
    listener = socket.create_server((address, 0 if is_moved else int(port)), family=family(address))
    if manner:
        mapper = socket.socket(family(address), socket.SOCK_DGRAM)
        mapper.bind(("", MAPPER_PORT))
        arguments = mapper, manner, int(port), listener.getsockname()[1]
        threading.Thread(target=serve_as_mapper, args=arguments, daemon=True).start()
    print("listening")
    while True:
        with listener.accept()[0] as stream:
            answer(stream, driver, decision)


def answer(stream, driver, decision):
    _, revision, data = receive_setup(stream, b"MPA ID Req Frame")
    ird, ord_ = struct.unpack(">HH", data[:4])
    assert revision == 2 and ird & PEER_TO_PEER and ord_ & RTR_READ, "no ready-to-receive message"
    # Both pick the empty READ, and make room for it.
    terms = struct.pack(">HH", PEER_TO_PEER | max(ord_ & DEPTH, 1), RTR_READ | ird & DEPTH)
    if decision == "reject":
        # irdma states the length of the request's private data here, and not of its own.
        length = 4 + (len(data) if driver == "irdma" else 2)
        return stream.sendall(b"MPA ID Rep Frame" + struct.pack(">BBH", CRC | ENHANCED | REJECTED, 2, length) + terms + b"no")
    stream.sendall(b"MPA ID Rep Frame" + struct.pack(">BBH", CRC | ENHANCED, 2, 4) + terms)
    opcode, segment = receive_frame(stream)
    assert opcode == READ_REQUEST and segment[30:34] == bytes(4), segment
    send_frame(stream, bytes([0xC1, 0x40 | READ_RESPONSE]) + segment[18:30])
    print("established")


def garble(address):
    with socket.socket(family(address), socket.SOCK_DGRAM) as mapper:
        for first, length in (4, 47), (4, 65), (5, 64), (0x44, 64), (ACCEPT << 4 | 4, 48):
            mapper.sendto(bytes([first]).ljust(length, b"\0"), (address, MAPPER_PORT))


def ask_each(address, *ports):
    print(*(ask(address, int(port)) for port in ports))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    {"connect": connect, "listen": listen, "ask": ask_each, "garble": garble}[sys.argv[1]](*sys.argv[2:])
