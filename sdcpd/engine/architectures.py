"""The architectures that the pinned llama.cpp runs properly only if it is used in a special way.

Its interface does not tell them apart, and trying is no way to find out: it aborts the process or
computes something else. The names come from its source, so a new pin has to look there again.
"""

# Their memory aborts on being asked to copy a part of a sequence. See `seq_cp` in
# llama-kv-cache-dsv4.cpp and llama-memory-hybrid-idx.cpp, and `create_memory` in llama-model.cpp.
COPY_ONLY_WHOLE = frozenset({"deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp"})
# They give every sequence KV memory of its own, so a window that kept all tokens would take the
# whole context once for each. See the constructor in llama-kv-cache-dsv4.cpp.
OWN_WINDOWS = frozenset({"deepseek4", "deepseek41"})
# Their sparse attention needs flash attention, and KV memory that holds only one sequence.
# Otherwise they get dense attention, which they were not trained with. See models/minimax-m3.cpp.
ONE_SEQUENCE = frozenset({"minimax-m3"})
# A call with several sequences writes their recurrent states over those of others. See the offset
# of the view of `ssm_states_all` in models/plamo2.cpp.
ONE_SEQUENCE_A_CALL = frozenset({"plamo2"})


def caveats_of(architecture: str) -> list[str]:
    """Returns a sentence for each thing that a model has to do without for these reasons."""
    if architecture in COPY_ONLY_WHOLE:
        return [
            f"llama.cpp cannot copy a part of a {architecture} model's KV, so sessions share no "
            "prefix and none is saved. A chat's next turn still reuses what is in memory."
        ]
    if architecture in ONE_SEQUENCE:
        return [
            f"llama.cpp keeps a {architecture} model's sparse attention for only one sequence, so "
            "answers are written one at a time and only the last one's KV is reused."
        ]
    if architecture in ONE_SEQUENCE_A_CALL:
        return [
            f"llama.cpp mixes up the states of a {architecture} model's sequences in a shared "
            "pass, so sessions take turns and are no faster together than one after another."
        ]
    return []
