"""Keeps a long run of characters from overflowing the stack in llama.cpp's tokenizer.

Many pre-tokenizers use std::regex, which recurses for every character of a word. An ordinary
thread's stack overflows at a word of about 25,000 characters, and that ends the process.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sdcpd.engine.library import llama

# About twice what the hungriest pre-tokenizer was seen to use.
STACK_BYTES_PER_CHARACTER = 1 << 10
# A text of this length needs a small part of any thread's stack.
SHORT_TEXT = 512
# This is several times the longest token, and still fits on any thread's stack.
MAX_FORCED_BYTES = 1024

T = TypeVar("T")

# Python takes the size of a new thread's stack from a setting of the whole process.
_stack_size_lock = threading.Lock()


def with_stack_for(longest_word: int, tokenise: Callable[[], T]) -> T:
    """Calls `tokenise` on a stack deep enough for such a word. Only the used part takes memory."""
    if longest_word <= SHORT_TEXT:
        return tokenise()
    # Whole MiB, and no less than usual, since another thread may start while the size is set.
    size = max(8, 1 + (longest_word * STACK_BYTES_PER_CHARACTER >> 20)) << 20
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(size)
            try:
                result = thread.submit(tokenise)
            finally:
                threading.stack_size(usual)
        return result.result()


_Tokenize = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32),
    *(ctypes.c_bool, ctypes.c_bool),
)
_llama_tokenize = ctypes.cast(llama._lib.llama_tokenize, _Tokenize)


def _tokenize_start(vocabulary: int, text: int, length: int, *rest: int) -> int:
    if length > MAX_FORCED_BYTES:
        # Decoding drops a last character that the cut has left incomplete.
        length = len(ctypes.string_at(text, MAX_FORCED_BYTES).decode(errors="ignore").encode())
    return int(_llama_tokenize(vocabulary, text, length, *rest))


# Stands in for `llama_tokenize` in llguidance, which at every step tokenises all the text that a
# grammar forces. We use only the first of those tokens, so the start of that text is enough.
_callback = _Tokenize(_tokenize_start)
TOKENIZE_ADDRESS = ctypes.cast(_callback, ctypes.c_void_p).value
