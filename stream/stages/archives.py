"""Files that come inside others, and are unpacked into the cache."""

import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, cast

from voxloom.engine import folders
from voxloom.stream import checksums
from voxloom.stream.errors import ManifestError, WeightsError
from voxloom.stream.stages import weights

MAX_UNZIPPED = 1 << 35  # bytes

Name = tuple[str, ...]  # the parts of a member's path


def untarred(archive: Path, member: str) -> Path:
    """Unpack a file from a tar archive, which may be compressed."""
    import tarfile

    try:
        with tarfile.open(archive) as entries:
            entry = next((x for x in entries if x.isfile() and Path(x.name) == Path(member)), None)
            if entry is None:
                content = None
            elif entry.size > weights.MAX_BYTES:
                raise OSError(f"it is larger than {weights.MAX_BYTES:,} bytes")
            else:
                content = cast(IO[bytes], entries.extractfile(entry)).read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = str(error).partition(":\n")[0]
        raise WeightsError(f"cannot take {member} from the tar file {archive}: {reason}") from None
    if content is None:
        raise WeightsError(f"{archive} holds no file {member!r}")
    return weights.unpacked(content)


def unzipped(path: Path, wanted: Callable[[Name], bool]) -> tuple[Path, list[Name]]:
    """Unpack the wanted files of a zip archive. Gives their folder, and all members' names.

    Each file is checked against the archive's CRC, and is unpacked again if it differs.
    """
    with ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            top = folders.folder("unpacked") / f"zip-{checksums.digest(path)[:32]}"
            members = {_name(each): each for each in archive.infolist()}
            files = {x: each for x, each in members.items() if not each.is_dir() and wanted(x)}
            if sum(each.file_size for each in files.values()) > MAX_UNZIPPED:
                raise ValueError(f"it holds more than {MAX_UNZIPPED >> 30} GiB")
            for name, member in files.items():
                if not _is_copy(target := top.joinpath(*name), member):
                    with (
                        archive.open(member) as source,
                        weights.caching(f"the files of {path}"),
                        folders.writing(target, top.parent) as file,
                    ):
                        shutil.copyfileobj(source, file)
        except WeightsError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.error, zlib.error) as error:
            raise ManifestError(f"{path}: cannot unpack it: {error}") from None
    return top, list(members)


def _name(member: zipfile.ZipInfo) -> Name:
    """No name leads out of the folder. PowerShell writes them with backslashes."""
    member.filename = member.filename.replace("\\", "/")
    return tuple(part for part in member.filename.split("/") if part not in ("", ".", ".."))


def _is_copy(path: Path, member: zipfile.ZipInfo) -> bool:
    try:
        return (
            path.stat().st_size == member.file_size and checksums.checksum(path, _crc) == member.CRC
        )
    except OSError:
        return False


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
