"""A response as its events have told it so far."""

from sdcpd.api_errors import ApiError
from sdcpd.prompting.request import Json

UNFINISHED = ("queued", "in_progress")


class Progress:
    """Numbers a response's events, and follows them, so that it can say what has been sent.

    It needs nothing but the events. A response whose model has gone thus still has its text.
    """

    def __init__(self, response: Json) -> None:
        """`response` is the response as it begins."""
        self.response = response
        self.num_events = 0
        self._done: list[Json] = []
        # The item that is in progress, and what has been added to it.
        self._item: Json | None = None
        self._deltas: list[str] = []

    @property
    def has_ended(self) -> bool:
        return self.response["status"] not in UNFINISHED

    def event(self, kind: str, **members: object) -> Json:
        """Makes the next event."""
        event = {"type": f"response.{kind}", "sequence_number": self.num_events, **members}
        self.follow(event)
        return event

    def follow(self, event: Json) -> None:
        self.num_events += 1
        self.response = event.get("response", self.response)
        if event["type"] == "response.output_item.added":
            self._item, self._deltas = event["item"], []
        elif event["type"] == "response.output_item.done":
            self._done.append(event["item"])
            self._item = None
        elif "delta" in event:
            self._deltas.append(event["delta"])

    def so_far(self) -> Json:
        """Returns the response as a client that polls is to see it."""
        return self.response if self.has_ended else self._with_output("in_progress")

    def ending(self, outcome: Json) -> Json:
        """Makes the last event, which gives the response these members and its output."""
        # The API has no event for a response that was cancelled.
        kind = "incomplete" if outcome["status"] == "cancelled" else outcome["status"]
        return self.event(kind, response=self._with_output("incomplete") | outcome)

    def _with_output(self, status_of_last: str) -> Json:
        output = list(self._done)
        if item := self._item:
            text = "".join(self._deltas)
            if "content" in item:
                item = item | {"content": [text_part(item["type"] == "reasoning", text)]}
            elif item["type"] == "function_call":
                item = item | {"arguments": text}
            output.append(item | {"status": status_of_last})
        return self.response | {"output": output}


def text_part(is_reasoning: bool, text: str) -> Json:
    if is_reasoning:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def failed(error: ApiError) -> Json:
    """Returns the outcome of a response that has failed."""
    # Clients send a request again after a `server_error`, which cannot cure a bad one.
    code = "invalid_prompt" if error.status == 400 else "server_error"
    return {"status": "failed", "error": {"code": code, "message": str(error)}}


def cancelled() -> Json:
    return {"status": "cancelled"}
