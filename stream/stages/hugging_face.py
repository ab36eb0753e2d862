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


def fetch(repository: str, needed: Callable[[Names], Names]) -> tuple[Path, Names]:
    """Fetch the files that are `needed` of all that it has. Gives their folder, and all the names.

    The network is not used while the cache has them.
    """
    import huggingface_hub as hub  # slow to import

    def download(listing: _Listing, names: Names, cached: bool) -> tuple[Path, Names]:
        for name in names:
            path = hub.hf_hub_download(
                repository, str(name), revision=listing.commit, local_files_only=cached
            )
        return Path(path).parents[len(name.parts) - 1], listing.names

    kept = folders.folder("weights") / "listings" / repository.replace("/", "--")
    with suppress(OSError, ValueError):
        listing = msgspec.json.decode(kept.read_bytes(), type=_Listing)
        return download(listing, needed(listing.names), cached=True)
    try:
        about = hub.model_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        listing = _Listing(str(about.sha), [each.rfilename for each in about.siblings or ()])
    except Exception as error:  # Its versions use different HTTP libraries, whose errors get out.
        with suppress(OSError, ValueError):  # Another program may have fetched it.
            top = Path(hub.snapshot_download(repository, local_files_only=True))
            return top, [PurePosixPath(path.relative_to(top)) for path in top.rglob("*")]
        raise _failure(repository, error) from None
    names = needed(listing.names)
    try:
        found = download(listing, names, cached=False)
    except Exception as error:
        raise _failure(repository, error) from None
    with suppress(OSError), folders.writing(kept, kept.parent) as file:
        file.write(msgspec.json.encode(listing))
    return found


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
