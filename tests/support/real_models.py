"""Real models, which are pulled into the developer's own store so that each is fetched only once.

Tests get only their files. No command or daemon under test may be given that store, since what
else lies in it differs from one machine to the next.
"""

import os
from pathlib import Path

from sdcpd.config.settings import Config
from tests.support.daemon import sdcpd

# This is read before the suite points the variable at a store of its own.
KEPT_STORE = Config(models_dir=os.environ.get("SDCPD_MODELS_DIR", "")).models_path


def pulled(spec):
    done = sdcpd("pull", "--no-drafter", spec, models_dir=KEPT_STORE)
    return Path(done.stdout.splitlines()[-1])
