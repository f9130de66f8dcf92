"""The folder where pulled models live.

`v1/<owner>/<repo>/<QUANT>/` holds one model's GGUF file or files, and its projector as `mmproj*` if
it sees. It is filled under another name and renamed when whole, so a folder with that name is
always complete. Converted folders have `.local/<hash>` for their owner and repository; imported
files lie in `v1/.imported/<name>/`.

Beside that folder, `.<QUANT>.partial` is the one being filled, `.<QUANT>.downloads` holds what was
fetched so far, and `.<QUANT>.replaced` is an old version on its way out. Only the holder of
`.<QUANT>.lock` changes any of them, and it then makes `changes` one byte longer.
"""

from sdcpd.models.store.contents import Stored
from sdcpd.models.store.model_store import ModelStore

__all__ = ["ModelStore", "Stored"]
