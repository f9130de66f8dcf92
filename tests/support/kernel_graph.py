"""A ggml graph that any build of our kernels can compute: in this process, or in an emulator."""

import ctypes
import struct
import subprocess
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass

import numpy as np

from sdcpd.engine import library
from sdcpd.engine.kernels.choice import IMAGE_DEVICE
from sdcpd.engine.kernels.native import Kernels, Type
from tests.engine.test_rowwise import TYPES, InitParams, ggml

USAGE_WEIGHTS = 1
TENSOR_BYTES = 336  # run_graph.c asserts it


@dataclass
class Weights:
    """Matrices as a GGUF file holds them."""

    kind: Type
    stored: np.ndarray
    num_inputs: int


class KernelGraph:
    """A graph under construction. Running it gives the bytes of each wanted output, by label."""

    def __init__(self, for_images=False):
        self._device = IMAGE_DEVICE if for_images else 0
        self._context = ggml("init", InitParams(4 << 20, None, True))
        self._graph = ggml("new_graph", self._context)
        self._inputs, self._outputs, self._buffer = [], {}, None

    def tensor(self, given):
        if isinstance(given, Weights):
            kind, array = given.kind, given.stored
            shape = (*array.shape[:-1], given.num_inputs)
        else:
            kind, array, shape = TYPES[given.dtype.type], given, given.shape
        sizes = (c_int64 * len(shape))(*shape[::-1])
        made = ggml("new_tensor", self._context, int(kind), len(shape), sizes)
        self._inputs.append((made, array.tobytes()))
        return made

    @property
    def inputs(self):
        return [tensor for tensor, _ in self._inputs]

    def op(self, name, *arguments):
        """Calls ggml's function of that name, with a new tensor for each array."""
        given = [self.tensor(a) if isinstance(a, np.ndarray | Weights) else a for a in arguments]
        return ggml(name, self._context, *given)

    def want(self, label, op):
        assert label not in self._outputs
        self._outputs[label] = op
        self.compute_next(op)

    def compute_next(self, op):
        ggml("build_forward_expand", self._graph, op, result=None)

    def close(self):
        ggml("backend_buffer_free", self._buffer, result=None)
        ggml("free", self._context, result=None)

    def run_here(self, variant, threads):
        kernels = Kernels(variant)
        assert kernels.bind(library.llama._lib._handle)
        kernels.use_threads(threads)
        # Not registered with ggml, so the models of this process's other tests do not get it.
        registry = ctypes.CDLL(kernels.path).ggml_backend_init
        registry.restype = c_void_p
        device = ggml("backend_reg_dev_get", c_void_p(registry()), c_size_t(self._device))
        return self._run_on(ggml("backend_dev_init", device, None))

    def run_on_ggml(self):
        library.start_backend()
        return self._run_on(ggml("backend_init_by_name", b"CPU", None))

    def _run_on(self, backend):
        base, size = self._fill()
        for op in self._outputs.values():
            assert ggml("backend_supports_op", backend, op, result=c_bool)
        assert ggml("backend_graph_compute", backend, self._graph, result=c_int) == 0
        ggml("backend_free", backend, result=None)
        return self._results(base, ctypes.string_at(base, size))

    def run_by(self, command, threads, too_short=None):
        """Computes it in the build of run_graph.c that `command` starts.

        The tensor `too_short` gets a byte less than it needs.
        """
        base, size = self._fill()
        addresses, sizes, tensor = [], [], ggml("get_first_tensor", self._context)
        while tensor:
            addresses.append(tensor.value)
            sizes.append(ggml("nbytes", tensor, result=c_size_t))
            tensor = ggml("get_next_tensor", self._context, tensor)
        if too_short:
            sizes[addresses.index(too_short.value)] -= 1
        numbers = self._device, threads, len(addresses), base, size, *addresses, *sizes
        request = [
            struct.pack(f"{len(numbers)}Q", *numbers),
            *(ctypes.string_at(address, TENSOR_BYTES) for address in addresses),
            ctypes.string_at(base, size),
        ]
        done = subprocess.run(command, input=b"".join(request), capture_output=True)
        assert (done.returncode, len(done.stdout)) == (0, size), done.stderr.decode()
        return self._results(base, done.stdout)

    def _fill(self):
        """Puts the inputs in place and zeros everywhere else. Returns where all that lies."""
        if self._buffer is None:
            host = ggml("backend_cpu_buffer_type")
            self._buffer = ggml("backend_alloc_ctx_tensors_from_buft", self._context, host)
            ggml("backend_buffer_set_usage", self._buffer, USAGE_WEIGHTS, result=None)
        ggml("backend_buffer_clear", self._buffer, 0, result=None)
        for tensor, data in self._inputs:
            ctypes.memmove(ggml("get_data", tensor), data, len(data))
        base = ggml("backend_buffer_get_base", self._buffer).value
        return base, ggml("backend_buffer_get_size", self._buffer, result=c_size_t)

    def _results(self, base, memory):
        results = {}
        for label, op in self._outputs.items():
            start = ggml("get_data", op).value - base
            results[label] = memory[start : start + ggml("nbytes", op, result=c_size_t)]
        return results
