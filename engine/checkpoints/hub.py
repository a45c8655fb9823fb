"""Files from the Hugging Face hub or a mirror of it. Each is asked for by name, as a mirror may list none."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from saltgate.engine.errors import ModelError

# `huggingface_hub` is imported where it is used: it is slow to load, and HTTP workers only ever open folders.


@dataclass(frozen=True)
class HubRepository:
    id: str
    revision: str | None = None  # a commit, a tag or a branch

    @classmethod
    def parse(cls, source: str) -> Self:
        """Reads `owner/name` or `owner/name@revision`."""
        repository, at, revision = source.partition("@")
        if at and not revision:
            raise ModelError(f"{source} needs a commit, a tag or a branch after the @")
        return cls(repository, revision or None)

    @classmethod
    def cached_in(cls, folder: Path) -> Self | None:
        """The commit that has this folder in the local cache, if any has."""
        if folder.parent.name != "snapshots":
            return None
        found = cls(folder.parents[1].name.removeprefix("models--").replace("--", "/"), folder.name)
        cached = found.cached_folder("config.json")
        return found if cached and cached.samefile(folder) else None

    def __str__(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id

    def cached_folder(self, holding: str) -> Path | None:
        """The revision's folder in the local cache, if it holds a file of that name."""
        from huggingface_hub import try_to_load_from_cache

        with self._explaining():
            file = try_to_load_from_cache(self.id, holding, revision=self.revision)
        return Path(file).parent if isinstance(file, str) else None

    def is_known_to_lack(self, name: str) -> bool:
        """Whether the local cache has a note that the revision has no such file. A mirror leaves none."""
        from huggingface_hub import try_to_load_from_cache

        with self._explaining():
            return not isinstance(try_to_load_from_cache(self.id, name, revision=self.revision), str | None)

    def fetch(self, names: Iterable[str], *, with_progress: bool = False) -> set[Path]:
        """Downloads those of the files that exist, in order. Returns the folder of each commit seen."""
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        class NoBar(tqdm):
            def __init__(self, *arguments: object, **options: object) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        folders = set()
        for name in names:
            with self._explaining():
                try:
                    file = hf_hub_download(
                        self.id, name, revision=self.revision, tqdm_class=None if with_progress else NoBar
                    )
                except errors.RemoteEntryNotFoundError:
                    continue
                except errors.LocalEntryNotFoundError as error:
                    # A mirror's 404 lacks the header by which the hub's client knows a missing file.
                    cause = error.__cause__
                    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                        continue
                    raise
            folders.add(Path(file).parents[name.count("/")])
        return folders

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise ModelError(f"{self.id} is gated: accept its terms on the hub and set HF_TOKEN") from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self.id} has no revision {self.revision!r} on the hub") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(f"{self} is neither a folder nor a model on the hub") from error
        except Exception as error:  # of the hub's client, its HTTP library, its storage layer or the disk
            cause = " ".join(str(error.__cause__ or error).split())
            raise ModelError(f"{self} is not a folder, and downloading it failed: {cause}") from error
