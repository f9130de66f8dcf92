"""The frames of HTTP/2 (RFC 9113, sections 4 and 6), to and from octets."""

import struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The least that a peer must take, and the most that we do.
MAX_FRAME_BYTES = 1 << 14
# The most that a peer may say that it takes.
LARGEST_FRAME_BYTES = (1 << 24) - 1
MAX_STREAM_ID = MAX_WINDOW_BYTES = (1 << 31) - 1
FIRST_WINDOW_BYTES = (1 << 16) - 1

# Kinds of frame.
DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS = range(5)
PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(5, 10)
# Flags.
END_STREAM = ACK = 0x01
END_HEADERS, PADDED, HAS_PRIORITY = 0x04, 0x08, 0x20
# Settings.
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE = range(1, 5)
MAX_FRAME_SIZE, MAX_HEADER_LIST_SIZE = 5, 6
# Error codes.
NO_ERROR, PROTOCOL_ERROR, FLOW_CONTROL_ERROR, FRAME_SIZE_ERROR = 0, 1, 3, 6
REFUSED_STREAM, CANCEL, COMPRESSION_ERROR, ENHANCE_YOUR_CALM = 7, 8, 9, 11

SETTING = struct.Struct(">HI")
# The length and the kind share the first word.
_HEAD = struct.Struct(">IBI")
_FIXED_LENGTHS = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_OF_A_STREAM = {DATA, HEADERS, PRIORITY, RST_STREAM, CONTINUATION}
_OF_THE_CONNECTION = {SETTINGS, PING, GOAWAY}

# A frame's kind, flags, stream and payload.
Frame = tuple[int, int, int, bytes]


class BrokenProtocol(Exception):
    """The peer has broken a rule of HTTP/2, which ends the connection."""

    def __init__(self, reason: str, code: int = PROTOCOL_ERROR) -> None:
        super().__init__(reason)
        self.code = code


def frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


def split_frames(data: bytes) -> tuple[list[Frame], bytes]:
    """Returns the whole frames at the start of `data`, and the rest. Raises BrokenProtocol."""
    frames = []
    start = 0
    while start + _HEAD.size <= len(data):
        word, flags, stream = _HEAD.unpack_from(data, start)
        length, kind, stream = word >> 8, word & 0xFF, stream & MAX_STREAM_ID
        if length > MAX_FRAME_BYTES or _FIXED_LENGTHS.get(kind, length) != length:
            raise BrokenProtocol(f"a frame of kind {kind} has {length} octets", FRAME_SIZE_ERROR)
        if kind in (_OF_THE_CONNECTION if stream else _OF_A_STREAM):
            raise BrokenProtocol(f"a frame of kind {kind} names stream {stream}")
        end = start + _HEAD.size + length
        if end > len(data):
            break
        frames.append((kind, flags, stream, data[end - length : end]))
        start = end
    return frames, data[start:]


def content_of(kind: int, flags: int, payload: bytes) -> bytes:
    """Returns the payload of a DATA or HEADERS frame, without its padding and its priority."""
    start = 5 if kind == HEADERS and flags & HAS_PRIORITY else 0
    end = len(payload)
    if flags & PADDED:
        start += 1
        end -= payload[0] if payload else 0
    if start > end:
        raise BrokenProtocol("a frame is shorter than its padding and priority")
    return payload[start:end]
