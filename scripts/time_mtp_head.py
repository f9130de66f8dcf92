"""Times a step of a file's MTP head beside a pass of its model: python time_mtp_head.py MODEL.gguf

The step is timed on a text of common tokens, and on one of rare tokens, for which the head has to
read the whole output matrix.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from sdcpd.engine.kernels.choice import attach_kernels
from sdcpd.engine.llama import LlamaModel
from sdcpd.engine.model import Chunk
from sdcpd.models.identity import identify
from sdcpd.models.mtp import head_of
from sdcpd.objects.hidden_rows import HiddenRows, create_table
from sdcpd.planning.hardware import default_threads
from sdcpd.planning.placement import ModelPlacement
from sdcpd.worker.loaded_head import load_head

CONTEXT, REPEATS = 128, 15

path = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    file = identify(path, path.stem, Path(folder))
head_file = head_of(file) or sys.exit(f"{path} has no MTP head.")
threads, kernels = default_threads(), attach_kernels("auto")
target = LlamaModel(path, kernels, CONTEXT, 1, threads)
rows = HiddenRows(create_table(file.hidden_size), is_writer=False)
head = load_head(ModelPlacement(head_file, 0, "f16"), kernels, CONTEXT, 1, threads, int, rows)

cases = {
    "pass of the model": (target, 0),
    "step, common tokens": (head, 0),
    "step, whole matrix": (head, file.vocabulary_size - 1),
}
times: dict[str, list[float]] = {name: [] for name in cases}
for _ in range(REPEATS):
    for name, (model, token) in cases.items():
        before = model.busy_s
        model.forward([Chunk(0, 0, [token], 1)])
        times[name].append(1000 * (model.busy_s - before))
        model.truncate(0, 0)
print(f"{kernels}, {threads} threads; median ms")
print(", ".join(f"{name} {median(each):.1f}" for name, each in times.items()))
