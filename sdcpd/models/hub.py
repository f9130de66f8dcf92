"""Lists and downloads the files of a Hugging Face repository."""

import contextlib
import hashlib
import io
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from sdcpd.errors import UserError
from sdcpd.models.identity import SPLIT_NAME, parts_of
from sdcpd.models.progress import progress

TIMEOUT_S = 30
_QUANTISATION_AT_END = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*))$"
)


class HubRepository:
    """One revision of a repository, so that files cannot change between downloads."""

    def __init__(self, repository: str) -> None:
        self.id = repository
        with self._explaining():
            info = HfApi().model_info(repository, timeout=TIMEOUT_S)
        self._revision = info.sha
        self.files = [sibling.rfilename for sibling in info.siblings or []]

    def size_of(self, name: str) -> int:
        return self._metadata(name).size or 0

    def download(self, name: str, folder: Path) -> Path:
        metadata = self._metadata(name)
        with self._explaining(), contextlib.ExitStack() as stack:
            is_large = (metadata.size or 0) > 10_000_000
            report = stack.enter_context(progress(f"Downloading {name}")) if is_large else None

            class Bar(tqdm):
                def __init__(self, *args: Any, **options: Any) -> None:
                    options |= {"file": io.StringIO(), "disable": False}
                    super().__init__(*args, **options)  # type: ignore[no-untyped-call]

                def display(self, *_: Any, **__: Any) -> None:
                    if report:
                        report(int(self.n), metadata.size)

            path = Path(
                hf_hub_download(
                    self.id, name, revision=self._revision, local_dir=folder, tqdm_class=Bar
                )
            )
        # The hub tags a large file with its SHA-256.
        if re.fullmatch(r"[0-9a-f]{64}", metadata.etag or ""):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if digest != metadata.etag:
                path.unlink()
                raise UserError(f"{name} arrived damaged (its checksum is wrong). Pull it again.")
        return path

    def _metadata(self, name: str) -> Any:
        with self._explaining():
            url = hf_hub_url(self.id, name, revision=self._revision)
            return get_hf_file_metadata(url, timeout=TIMEOUT_S)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise UserError(
                f"{self.id} is gated. Accept its terms on Hugging Face, then set HF_TOKEN."
            ) from None
        except RepositoryNotFoundError:
            raise UserError(
                f"Hugging Face has no repository {self.id}. Check the name, or set HF_TOKEN if "
                "it is private."
            ) from None
        except Exception as error:  # its HTTP and Xet libraries share no base class
            raise UserError(
                f"{self.id} could not be fetched from Hugging Face: {error}\n"
                "Check the name and the network, then try again. Offline, give a GGUF file."
            ) from None


def choose_gguf(repository: str, files: list[str], quantisation: str) -> list[str]:
    """The file, or all the parts, with this quantisation; empty if there are no GGUF models."""
    stems = {}
    for name in sorted(files, key=len):
        base = PurePosixPath(name).name
        if name.lower().endswith(".gguf") and "mmproj" not in base.lower():
            split = SPLIT_NAME.fullmatch(base)
            stems[name] = (split[1] if split else base[: -len(".gguf")]).upper()
    wanted = re.compile(rf"(^|[-._]){re.escape(quantisation).replace('F16', 'FP?16')}$")
    for name, stem in stems.items():
        if wanted.search(stem):
            if missing := set(parts_of(name)) - set(files):
                raise UserError(f"{repository} lacks {min(missing)}; choose another quantisation.")
            return parts_of(name)
    if stems and not any(name.endswith(".safetensors") for name in files):
        found = (_QUANTISATION_AT_END.search(stem) for stem in stems.values())
        offered = {match[1] for match in found if match} or {
            re.split(r"[-.]", stem)[-1] for stem in stems.values()
        }
        raise UserError(
            f"{repository} has no {quantisation} file. Name one of these after a colon: "
            f"{', '.join(sorted(offered))}."
        )
    return []
