"""A child process whose plan is the Python source that it runs, with `parent` in scope."""

from sdcpd.processes.child import Launch
from sdcpd.processes.in_child import run_child

PRELUDE = "import os, signal, time\nfrom sdcpd.errors import UserError\n"


def scripted(source):
    return Launch("tests.support.scripted_child", PRELUDE + source)


if __name__ == "__main__":
    run_child(lambda source, parent: exec(source, {"parent": parent}))
