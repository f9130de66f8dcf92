"""The marks that models put round their reasoning."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningMarks:
    """The marks that open and close one family's thoughts."""

    opener: str
    closer: str
    # Some models put marks round the answer too.
    answer_opener: str = ""
    answer_closer: str = ""
    # What gives these marks away in a template, where the opener would not do.
    sign: str = ""
    # What the model writes before either opener, unless its prompt has.
    lead: str = ""

    def is_open_in(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)

    def is_closed_in(self, prompt: str) -> bool:
        if self.answer_opener:
            # Here the closer may also be what opens any turn, so alone it says nothing.
            return prompt.rstrip().endswith((self.opener + self.closer, self.answer_opener))
        return prompt.rstrip().endswith(self.closer)

    def closed(self, prompt: str) -> str:
        """Closes the thought that `prompt` has opened, in the layout of its opener."""
        return prompt + (f"\n{self.closer}\n\n" if prompt.endswith("\n") else self.closer)


THINK = ReasoningMarks("<think>", "</think>")
MISTRAL_THINK = ReasoningMarks("[THINK]", "[/THINK]")
GEMMA_THOUGHT = ReasoningMarks("<|channel>thought", "<channel|>")

KNOWN_MARKS = (
    GEMMA_THOUGHT,
    MISTRAL_THINK,
    # Seed-OSS, MiniMax-M3, Hy3 and Apertus.
    ReasoningMarks("<seed:think>", "</seed:think>"),
    ReasoningMarks("<mm:think>", "</mm:think>"),
    ReasoningMarks("<think:opensource>", "</think:opensource>"),
    ReasoningMarks("<|inner_prefix|>", "<|inner_suffix|>"),
    # K2-Horizon has a pair for each effort, and its prompt opens one of them.
    ReasoningMarks("<ifm|think>", "</ifm|think>"),
    ReasoningMarks("<ifm|think_fast>", "</ifm|think_fast>"),
    ReasoningMarks("<ifm|think_faster>", "</ifm|think_faster>"),
    # Cohere's two generations.
    ReasoningMarks(
        "<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>", "<|END_TEXT|>", "<|START_TEXT|>"
    ),
    ReasoningMarks(
        "<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"
    ),
    # Kimi K3.
    ReasoningMarks(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "<|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    # Solar, Muse and Inkling, whose thought is a message of its own.
    ReasoningMarks(
        "<|think|>", "<|end|><|begin|>assistant", "<|content|>", sign="<|begin|>assistant<|think|>"
    ),
    ReasoningMarks(" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
    ReasoningMarks(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        "<|content_text|>",
        "<|end_message|>",
        lead="<|message_model|>",
    ),
    # Apriel.
    ReasoningMarks(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", "", "[END FINAL RESPONSE]"
    ),
    # Granite 3.3.
    ReasoningMarks("<think>", "</think>", "<response>", "</response>", "<response></response>"),
    THINK,
)


def find_marks(template_text: str, special_tokens: Container[str]) -> ReasoningMarks | None:
    """Finds a model's marks by what its template says and writes, or else by its tokens."""
    for marks in KNOWN_MARKS:
        if (marks.sign or marks.opener) in template_text:
            return marks
    for marks in (THINK, MISTRAL_THINK):
        if marks.closer in template_text or marks.closer in special_tokens:
            return marks
    return None


def marks_for_prompt(prompt: str, usual: ReasoningMarks | None) -> ReasoningMarks | None:
    """Returns the marks of the thought that `prompt` has opened, or else the `usual` ones."""
    candidates = (usual, *KNOWN_MARKS)
    return next((marks for marks in candidates if marks and marks.is_open_in(prompt)), usual)
