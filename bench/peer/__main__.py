"""The other side of the benchmarks and model checks: answers requests from Bench.Peer.

Messages travel on descriptors 3 and 4, so that a library's printing cannot corrupt them.
"""

import json
import os
import struct
import traceback

import numpy as np

from .session import Session
from .tensors import DTYPES

TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def decode(packet):
    """A packet is the length of a JSON header, the header, then the bytes of its tensors."""
    offset = 4 + struct.unpack_from(">I", packet)[0]
    header = json.loads(packet[4:offset])
    tensors = []
    for layout in header["tensors"]:
        count = int(np.prod(layout["shape"]))
        flat = np.frombuffer(packet, DTYPES[layout["type"]], count, offset)
        tensors.append(flat.reshape(layout["shape"]).copy())
        offset += flat.nbytes
    return header["body"], tensors


def encode(body, tensors):
    layouts = [{"type": TYPE_NAMES[t.dtype], "shape": t.shape} for t in tensors]
    header = json.dumps({"body": body, "tensors": layouts}).encode()
    return b"".join([struct.pack(">I", len(header)), header, *(t.tobytes() for t in tensors)])


def serve(requests, replies):
    session = Session()
    while length := requests.read(4):
        request, tensors = decode(requests.read(struct.unpack(">I", length)[0]))
        try:
            value, tensors = getattr(session, request.pop("command"))(tensors, **request)
            reply = encode({"ok": value}, tensors)
        except Exception:
            reply = encode({"error": traceback.format_exc()}, [])
        replies.write(struct.pack(">I", len(reply)) + reply)
        replies.flush()


if __name__ == "__main__":
    serve(os.fdopen(3, "rb"), os.fdopen(4, "wb"))
