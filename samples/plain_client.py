"""A client that needs only pyzmq, written from docs/protocol.md.

voxloom serve &
python samples/plain_client.py call.wav [tcp://127.0.0.1:5555]     # 16-bit mono WAV
"""

import json
import secrets
import struct
import sys
import wave

import zmq

PREFIX = struct.Struct("<3sBI")  # magic, version, size of the head
CHUNK = struct.Struct("<IIQII")  # slot, epoch, offset, size, flags
ROW = struct.Struct("<IIIIQ")  # epoch, frames, samples, saved, offset
END, EPOCH = 1, 1


def connect(address):
    socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.routing_id = secrets.token_hex(16).encode()
    socket.reconnect_ivl, socket.linger = -1, 100
    socket.connect(address)
    return socket


def send(socket, head, body=b""):
    text = json.dumps(head).encode()
    socket.send(PREFIX.pack(b"VXL", 1, len(text)) + text + body, zmq.DONTWAIT)


def receive(socket, *types):
    while socket.poll(10_000):
        message = socket.recv()
        end = PREFIX.size + PREFIX.unpack_from(message)[2]
        head = json.loads(message[PREFIX.size : end])
        if head["type"] == "error":
            sys.exit(f"{head['code']}: {head['message']}")
        if head["type"] in types:
            return head, message[end:]
    sys.exit("the server does not answer")


def main(path, address="tcp://127.0.0.1:5555"):
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth()) != (1, 2):
            sys.exit(f"{path} is not 16-bit mono")
        rate, audio = file.getframerate(), file.readframes(file.getnframes())

    coordinator = connect(address)
    send(coordinator, {"type": "list"})
    workers = receive(coordinator, "directory")[0]["workers"] or sys.exit("there are no workers")
    worker = connect(max(workers, key=lambda each: each["free"])["address"])
    send(worker, {"type": "hello"})
    send(worker, {"type": "open", "epoch": EPOCH, "id": "sample", "rate": rate})
    stream, _ = receive(worker, "opened")

    # Audio keeps the session alive. A client with pauses would send pings too.
    sent, credit, ending, scores = 0, stream["window"], False, []
    while True:
        if sent < credit and not ending:
            data, ending = audio[sent:credit], credit >= len(audio)
            chunk = CHUNK.pack(stream["slot"], EPOCH, sent, len(data), END if ending else 0)
            send(worker, {"type": "audio", "count": 1}, chunk + data)
            sent += len(data)
        head, body = receive(worker, "results")
        _, frames, _, _, offset = ROW.unpack_from(body)  # one stream, so one row
        credit = offset + stream["window"]
        scores += struct.unpack_from(f"<{frames * head['width']}f", body, ROW.size)
        for _, event in head.get("events", []):
            print(json.dumps(event))
        if head.get("ended"):
            break
    send(worker, {"type": "bye"})
    print(json.dumps({"scores": scores}))


if __name__ == "__main__":
    main(*sys.argv[1:3])
