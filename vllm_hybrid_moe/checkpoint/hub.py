"""A repository on the hub, whose large files are fetched and dropped one by one."""

import shutil
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from vllm_hybrid_moe.checkpoint.files import LICENCE_FILES, SMALL_FILES, Files
from vllm_hybrid_moe.checkpoint.hub_requests import (
    TIMEOUT_SECONDS,
    asking_the_hub,
    repository_info,
)

_PARTIAL_CONTENT = 206


def _span(response: Any, start: int, size: int) -> bytes:
    from huggingface_hub.utils import hf_raise_for_status

    hf_raise_for_status(response)
    # A mirror may pass over the range, and send the file from its start.
    skipped, data = 0 if response.status_code == _PARTIAL_CONTENT else start, bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) >= skipped + size:
            break
    return bytes(data[skipped : skipped + size])


class HubFiles(Files):
    """`folder`, under `scratch`, starts with the small files alone. Headers are read by range."""

    def __init__(self, repository: str, scratch: Path, revision: str | None = None) -> None:
        self._repository = repository
        with asking_the_hub(repository):
            info = repository_info(repository, revision)
        # Every file comes from this one, even if the repository changes meanwhile.
        self.commit = str(info["sha"])
        super().__init__(scratch / Path(self.commit).name)
        for other in scratch.glob("*"):
            if other != self.folder:
                shutil.rmtree(other)
        self._sizes = {self.folder / file["rfilename"]: file["size"] for file in info["siblings"]}
        self.fetch([file for kind in SMALL_FILES + LICENCE_FILES for file in self.matching(kind)])

    def matching(self, pattern: str) -> list[Path]:
        found = (file for file in self._sizes if file.parent == self.folder)
        return sorted(file for file in found if fnmatch(file.name, pattern))

    def size(self, file: Path) -> int | None:
        return self._sizes.get(file)

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    def read(self, file: Path, start: int, size: int) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, http_backoff, http_stream_backoff, httpx

        url = hf_hub_url(self._repository, self._name(file), revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        request: dict[str, Any] = {"url": url, "headers": headers, "timeout": TIMEOUT_SECONDS}
        with asking_the_hub(self._repository), http_stream_backoff("GET", **request) as response:
            try:
                return _span(response, start, size)
            except httpx.TransportError:
                # The library repeats only what it reads whole, which a shard is too large for.
                if response.status_code != _PARTIAL_CONTENT:
                    raise
                return _span(http_backoff("GET", **request), start, size)

    def fetch(self, files: Sequence[Path]) -> None:
        from huggingface_hub import hf_hub_download

        for file in files:
            with asking_the_hub(self._repository):
                hf_hub_download(
                    self._repository, self._name(file), revision=self.commit, local_dir=self.folder
                )
