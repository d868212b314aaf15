"""Models on the Hugging Face Hub: hf://owner/repo/path.onnx, or hf://owner/repo@revision/path.onnx."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from shapewise.errors import ModelError, UsageError, import_extra

SCHEME = "hf://"
_MODEL_SUFFIXES = (".onnx", ".onnxtxt")


def is_hub_address(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(SCHEME)


@dataclass(frozen=True)
class HubAddress:
    repository: str
    revision: str | None
    path: str

    @staticmethod
    def parse(text: str) -> HubAddress:
        parts = [part for part in text.strip()[len(SCHEME) :].split("/") if part]
        if len(parts) < 2 or ".." in parts:
            raise UsageError(f"{text!r} is not of the form {SCHEME}owner/repo/path.onnx")
        name, _, revision = parts[1].partition("@")
        path = parts[2:]
        if len(path) > 1 and path[0] in ("blob", "resolve", "tree") and not revision:  # pasted from a web address
            revision, path = path[1], path[2:]
        return HubAddress(f"{parts[0]}/{name}", revision or None, "/".join(path))

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.repository}{revision}/{self.path}".rstrip("/")

    @property
    def is_folder(self) -> bool:
        return not posixpath.splitext(self.path)[1]

    def models(self) -> list[str]:
        """The addresses of the ONNX files in this repository, or in this folder of it."""
        with self._client() as hub:
            files = hub.list_repo_files(self.repository, revision=self.revision)
        inside = (file for file in files if file.startswith(f"{self.path}/".lstrip("/")))
        found = [str(replace(self, path=file)) for file in inside if file.lower().endswith(_MODEL_SUFFIXES)]
        if not found:
            raise ModelError(f"{self} holds no ONNX file")
        return found

    def download(self) -> Path:
        """The file's place in the local cache. The client draws the progress bar, on standard error."""
        if self.is_folder:
            raise UsageError(f"name one of the ONNX files in {self}: {', '.join(self.models())}")
        with self._client() as hub:
            return Path(hub.hf_hub_download(self.repository, self.path, revision=self.revision))

    def download_beside(self, model: Path, locations: Iterable[str]) -> None:
        """Fetch data files from the commit that the downloaded `model` came from, so that they land beside it."""
        commit = model.parents[self.path.count("/")].name
        for location in locations:
            if not location.startswith("/") and ".." not in location.replace("\\", "/").split("/"):
                path = posixpath.normpath(posixpath.join(posixpath.dirname(self.path), location))
                with replace(self, path=path)._client() as hub:
                    hub.hf_hub_download(self.repository, path, revision=commit)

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
