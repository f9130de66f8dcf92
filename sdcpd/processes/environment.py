"""The environment in which a process that runs a model must start."""

import os

# A back end that is linked into llama.cpp, as Metal is, opens its driver in every process that
# uses llama.cpp, and starts threads there. These keep it from that. Modules are simply not loaded.
NO_GPU = {"GGML_METAL_DEVICES": "0", "GGML_DISABLE_VULKAN": "1", "CUDA_VISIBLE_DEVICES": ""}
# Variables such as LLAMA_ATTN_ROT_DISABLE and GGML_CPU_DISABLE_FUSION change what is computed.
LLAMA_CPP_VARIABLES = (b"LLAMA_", b"GGML_")


def llama_cpp_variables() -> list[tuple[bytes, bytes]]:
    return sorted(item for item in os.environb.items() if item[0].startswith(LLAMA_CPP_VARIABLES))


def worker_environment(uses_gpu: bool) -> dict[str, str]:
    """Returns the environment for a process that computes, in which the user's own tuning wins.

    These variables are for C libraries, which read them only as a process starts.
    """
    return {
        # Workers take turns on the same cores, so an idle one's threads must soon stop spinning;
        # but not at once, or they would sleep between the operations of a pass.
        "GOMP_SPINCOUNT": "10000",
        # Huge pages for the KV memory, in which every position of a layer is a page of its own.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "OPENBLAS_NUM_THREADS": "1",
        # Before it aborts, as on a full GPU, ggml would run a debugger while sessions wait.
        "GGML_NO_BACKTRACE": "1",
        **os.environ,
        **({} if uses_gpu else NO_GPU),
    }
