"""The entry point of a probe. Its plan is one question, to which it sends the answer."""

import pkgutil

from sdcpd.processes.in_child import Parent, run_child


def _answer(plan: tuple[str, tuple[object, ...]], parent: Parent) -> None:
    # Only the module that answers is imported, since a start waits for this.
    question, arguments = plan
    parent.send(pkgutil.resolve_name(f"sdcpd.{question}")(*arguments))


if __name__ == "__main__":
    run_child(_answer)
