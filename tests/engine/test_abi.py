"""Our declarations of ggml's binary interface against the headers that come with it."""

import subprocess
import sysconfig
from pathlib import Path

import sdcpd.engine.kernels
from sdcpd.engine.kernels.native import WEIGHT_TYPES

MEMBERS = {
    ("abi_tensor", "ggml_tensor"): "type buffer shape:ne steps:nb op params:op_params flags "
    "sources:src view_of:view_src view_offset:view_offs data name",
    ("abi_device_properties", "ggml_backend_dev_props"): "name description memory_free "
    "memory_total type id:device_id is_async:caps",
}
CONSTANTS = {
    "ABI_DEVICE_ACCEL": "GGML_BACKEND_DEVICE_TYPE_ACCEL",
    "ABI_USAGE_WEIGHTS": "GGML_BACKEND_BUFFER_USAGE_WEIGHTS",
    "ABI_F32": "GGML_TYPE_F32",
    "ABI_F16": "GGML_TYPE_F16",
    "ABI_SUCCESS": "GGML_STATUS_SUCCESS",
    "ABI_ALLOC_FAILED": "GGML_STATUS_ALLOC_FAILED",
    "ABI_FLAG_COMPUTE": "GGML_TENSOR_FLAG_COMPUTE",
    "ABI_I64": "GGML_TYPE_I64",
    "ABI_GLU_GEGLU": "GGML_GLU_OP_GEGLU",
    "ABI_GLU_SWIGLU": "GGML_GLU_OP_SWIGLU",
    "ABI_GLU_SWIGLU_OAI": "GGML_GLU_OP_SWIGLU_OAI",
    "ABI_ROPE_PLAIN": "GGML_ROPE_TYPE_NORMAL",
    "ABI_ROPE_VISION": "GGML_ROPE_TYPE_VISION",
    "ABI_ROPE_NEOX": "GGML_ROPE_TYPE_NEOX",
}
CONSTANTS |= {kind.name: f"GGML_TYPE_{kind.name}" for kind in WEIGHT_TYPES}
OPERATIONS = "ADD MUL RMS_NORM MUL_MAT SCALE SET_ROWS ROPE FLASH_ATTN_EXT GLU"
OPERATIONS += " MUL_MAT_ID CPY GATED_DELTA_NET UNARY NORM CLAMP RESHAPE COUNT"
CONSTANTS |= {f"ABI_UNARY_{n}": f"GGML_UNARY_OP_{n}" for n in ("TANH", "SIGMOID", "GELU", "SILU")}
CONSTANTS |= {f"ABI_OP_{name}": f"GGML_OP_{name}" for name in OPERATIONS.split()}


def test_layouts_and_constants_are_ggmls():
    pairs = list(CONSTANTS.items())
    for (ours, theirs), members in MEMBERS.items():
        pairs.append((f"sizeof(struct {ours})", f"sizeof(struct {theirs})"))
        for names in (member.split(":") for member in members.split()):
            pairs.append(
                (f"offsetof(struct {ours}, {names[0]})", f"offsetof(struct {theirs}, {names[-1]})")
            )
    source = "".join(f'#include "{name}.h"\n' for name in ("ggml-backend", "ggml_abi", "kernels"))
    source += "".join(f'_Static_assert((int){a} == (int){b}, "{a}");\n' for a, b in pairs)
    includes = (
        Path(sysconfig.get_path("platlib"), "include"),
        Path(sdcpd.engine.kernels.__path__[0]),
    )
    compiled = subprocess.run(
        ["cc", "-fsyntax-only", *(f"-I{folder}" for folder in includes), "-xc", "-"],
        input=source,
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr
