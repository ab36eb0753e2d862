"""Files of a repository on Hugging Face, which lie in that library's own cache."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from voxloom.engine import folders
from voxloom.stream.errors import WeightsError

Names = list[PurePosixPath]


class _Listing(msgspec.Struct):
    """It is kept, since a choice among only the files that were fetched could be another."""

    commit: str
    files: list[str]

    @property
    def names(self) -> Names:
        return [PurePosixPath(name) for name in self.files]


def fetch(
    repository: str, needed: Callable[[Names], Names], is_whole: Callable[[Names], bool]
) -> tuple[Path, Names]:
    """Fetch the files that are `needed` of all that it has. Gives their folder, and all the names.

    The network is not used while the cache has them.
    """
    import huggingface_hub as hub  # slow to import

    kept = _listings() / repository.replace("/", "--")
    with suppress(OSError, ValueError):
        listing = msgspec.json.decode(kept.read_bytes(), type=_Listing)
        # Even with `local_files_only`, a download may use the network.
        return _gathered(hub.try_to_load_from_cache, repository, listing, needed(listing.names))
    try:
        about = hub.model_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        listing = _Listing(str(about.sha), [each.rfilename for each in about.siblings or ()])
    except Exception as error:  # Its versions use different HTTP libraries, whose errors get out.
        with suppress(OSError, ValueError):  # Another program may have fetched it.
            top = Path(hub.snapshot_download(repository, local_files_only=True))
            cached = [PurePosixPath(path.relative_to(top).as_posix()) for path in top.rglob("*")]
            if is_whole(cached):
                return top, cached
        raise _failure(repository, error) from None
    names = needed(listing.names)
    try:
        found = _gathered(hub.hf_hub_download, repository, listing, names)
    except Exception as error:
        raise _failure(repository, error) from None
    with suppress(OSError), folders.writing(kept, kept.parent) as file:
        file.write(msgspec.json.encode(listing))
    return found


def cached() -> list[tuple[str, int, Path]]:
    """List the repositories that we have fetched and that are still there: name, bytes, folder."""
    if not (ours := {path.name for path in _listings().glob("*")}):
        return []
    import huggingface_hub as hub
    from huggingface_hub import errors

    with suppress(OSError, errors.CacheNotFound):
        return sorted(
            (each.repo_id, each.size_on_disk, each.repo_path)
            for each in hub.scan_cache_dir().repos
            if each.repo_type == "model" and each.repo_id.replace("/", "--") in ours
        )
    return []


def _listings() -> Path:
    return folders.folder("weights") / "listings"


def _gathered(
    get: Callable[..., object], repository: str, listing: _Listing, names: Names
) -> tuple[Path, Names]:
    for name in names:
        if not isinstance(path := get(repository, str(name), revision=listing.commit), str):
            raise FileNotFoundError(name)
        top = Path(path).parents[len(name.parts) - 1]
    return top, listing.names


def _failure(repository: str, error: Exception) -> WeightsError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated. Accept its terms on its page, and set HF_TOKEN to your token"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "there is no such folder, and no such repository. If it is private, set HF_TOKEN"
    else:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        cause = f"{reason}. If you are offline, download it elsewhere and give its folder"
    return WeightsError(f"cannot fetch {repository} from Hugging Face: {cause}")
