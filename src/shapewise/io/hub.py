"""Models on the Hugging Face Hub: hf://owner/repo/path.onnx, or hf://owner/repo@revision/path.onnx."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from shapewise.errors import ModelError, UsageError, import_extra

SCHEME, CONFIG = "hf://", "config.json"
_ADDRESS = re.compile(r"\s*(hf|https?)://", re.IGNORECASE)
_WEB_ROUTE = re.compile(r"^((?:(?:models|datasets|spaces)/)?[^/@]+/[^/@]+)/(?:blob|resolve|tree)/(?=.)")
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_MODEL_SUFFIXES = (".onnx", ".onnxtxt")


def is_hub_address(model: object) -> bool:
    return isinstance(model, str) and _ADDRESS.match(model) is not None


def names_onnx_file(address: str) -> bool:
    """What can be told without the client, which may not be installed."""
    return ".onnx" in address.lower()


def hub_endpoint() -> str:
    """The server that the client is set to ask."""
    return str(import_extra("huggingface_hub.constants", "hub").ENDPOINT)


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None
    path: str
    kind: str = "model"  # or dataset, or space

    @staticmethod
    def parse(text: str, checkpoint_extra: str = "transformers") -> HubAddress:
        """What the hub's client reads: an hf:// address, or that of a web page."""
        # A checkpoint needs more than the client, and one installation should be enough.
        extra = "hub" if names_onnx_file(text) else checkpoint_extra
        hub, errors = (import_extra(name, extra) for name in ("huggingface_hub.utils", "huggingface_hub.errors"))
        uri = text.strip()
        if uri.lower().startswith(SCHEME):  # people also paste the end of a web address after the scheme
            rest = "/".join(filter(None, uri[len(SCHEME) :].partition("?")[0].split("/")))
            uri = SCHEME + _WEB_ROUTE.sub(r"\1@", rest)
        try:
            found = hub.parse_hf_uri(uri, endpoint=hub_endpoint())
        except (errors.HfUriError, errors.HFValidationError):
            found = None
        if found is None or found.type == "bucket" or ".." in found.path_in_repo.split("/"):
            raise UsageError(f"{text!r} is not of the form {SCHEME}owner/repo/path.onnx, nor a page of the hub")
        return HubAddress(found.id, found.revision, found.path_in_repo.strip("/"), found.type)

    def __str__(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{SCHEME}{kind}{self.repository}{revision}/{self.path}".rstrip("/")

    @cached_property
    def is_folder(self) -> bool:
        """Whether it names a folder. For a suffix that we do not know, as in `v1.5`, the hub is asked."""
        suffix = posixpath.splitext(self.path)[1].lower()
        return not suffix or (suffix not in (*_MODEL_SUFFIXES, ".pt2", ".json") and bool(self._files()))

    def _files(self) -> list[str]:
        with self._client() as hub:
            files = hub.list_repo_files(self.repository, revision=self.revision, repo_type=self.kind)
        return [file for file in files if file.startswith(f"{self.path}/".lstrip("/"))]

    def configuration(self) -> HubAddress | None:
        """The address of the config.json that this address names, or that its folder holds."""
        if posixpath.basename(self.path) == CONFIG:
            return self
        path = posixpath.join(self.path, CONFIG)
        return replace(self, path=path) if self.is_folder and path in self._files() else None

    def fetch_configuration(self) -> tuple[HubAddress, Path] | None:
        """That config.json and its place in the local cache. The hub is asked for a listing only if the fetch fails."""
        is_named = posixpath.basename(self.path) == CONFIG
        if not (is_named or self.is_folder):
            return None
        config = self if is_named else replace(self, path=posixpath.join(self.path, CONFIG))
        try:
            return config, config.fetch()
        except ModelError:
            if self.configuration() is None:
                return None
            raise

    def names_beside(self) -> list[str]:
        """The names of the files in this file's folder."""
        home = posixpath.dirname(self.path)
        files = replace(self, path=home)._files()  # noqa: SLF001
        return [posixpath.basename(file) for file in files if posixpath.dirname(file) == home]

    def holds_models(self) -> bool:
        return any(file.lower().endswith(_MODEL_SUFFIXES) for file in self._files())

    def models(self) -> list[str]:
        """The addresses of the ONNX files in this repository, or in this folder of it."""
        found = [str(replace(self, path=file)) for file in self._files() if file.lower().endswith(_MODEL_SUFFIXES)]
        if not found:
            raise ModelError(f"{self} holds no ONNX file")
        return found

    def download(self) -> Path:
        """The file's place in the local cache. The client draws the progress bar, on standard error."""
        if self.is_folder:
            raise UsageError(f"name one of the ONNX files in {self}: {', '.join(self.models())}")
        return self.fetch()

    def commit_of(self, downloaded: Path) -> str:
        """The commit that a downloaded copy of this file came from."""
        return downloaded.parents[self.path.count("/")].name

    def download_beside(self, model: Path, locations: Iterable[str]) -> None:
        """Fetch data files from the commit that the downloaded `model` came from, so that they land beside it."""
        commit = self.commit_of(model)
        for location in locations:
            if not location.startswith("/") and ".." not in location.replace("\\", "/").split("/"):
                path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), location))
                replace(self, path=path, revision=commit).fetch()

    def safetensors_beside(self, commit: str) -> list[Any]:
        """The header of each safetensors file of the checkpoint whose config.json this is."""
        home = posixpath.dirname(self.path)
        with self._client() as hub, suppress(import_extra("huggingface_hub.errors", "hub").NotASafetensorsRepoError):
            where = {"revision": commit, "repo_type": self.kind}
            if not home:  # the client's call knows only the root of a repository
                return list(hub.get_safetensors_metadata(self.repository, **where).files_metadata.values())
            files = hub.list_repo_files(self.repository, **where)
            shards = (file for file in files if _SHARD.fullmatch(file.removeprefix(f"{home}/")) and "/" in file)
            return [hub.parse_safetensors_file_metadata(self.repository, file, **where) for file in shards]
        return []

    def fetch(self) -> Path:
        with self._client() as hub:
            return Path(hub.hf_hub_download(self.repository, self.path, revision=self.revision, repo_type=self.kind))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        hub = import_extra("huggingface_hub", "hub")
        errors = import_extra("huggingface_hub.errors", "hub")
        try:
            yield hub
        except errors.GatedRepoError:
            raise ModelError(f"{self.repository} is gated: ask for access, and log in with `hf auth login`") from None
        except errors.RepositoryNotFoundError:
            raise ModelError(f"the hub has no repository {self.repository}, or it is private") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.repository} has no revision {self.revision!r}") from None
        except errors.HFValidationError as error:
            raise UsageError(f"{self} is not a valid address: {error}") from None
        except Exception as error:  # the HTTP library behind the client, and so its errors, differ by version
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                raise ModelError(f"there is no {self}: {replace(self, path='')} lists the ONNX files") from None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ModelError(f"cannot fetch {self}: check the network and your access ({reason})") from None
