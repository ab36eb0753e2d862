"""Files that come inside others, and are unpacked into the cache."""

import json
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, cast

from voxloom.engine import folders, system
from voxloom.stream import checksums
from voxloom.stream.errors import ManifestError, WeightsError
from voxloom.stream.stages import weights

MAX_UNZIPPED = 1 << 35  # bytes
MAX_MEMBERS = 10_000  # that are unpacked from a tar archive
TAR_SUFFIXES = ".tar.bz2", ".tar.gz", ".tar.xz", ".tgz", ".tar"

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


def untarred_files(path: Path, wanted: Callable[[Name], bool]) -> tuple[Path, list[Name]]:
    """Unpack the wanted files of a tar archive. Gives their folder and their names.

    Even a list of its members takes a slow pass over it all, so that is kept, with their CRCs.
    """
    import lzma
    import tarfile

    try:
        top = folders.folder("unpacked") / f"tar-{checksums.digest(path)[:32]}"
        index, room = top.with_suffix(".json"), MAX_UNZIPPED
        with suppress(OSError, ValueError, TypeError):
            kept = {tuple(name): (size, crc) for name, size, crc in json.loads(index.read_bytes())}
            if all(_is_copy(top.joinpath(*name), *own) for name, own in kept.items()):
                return top, list(kept)
        kept = {}
        with tarfile.open(path) as archive:
            weights.announce(f"unpacking {path}")
            for member in archive:
                if member.isfile() and wanted(name := _parts(member.name)):
                    if (room := room - member.size) < 0 or len(kept) == MAX_MEMBERS:
                        limit = f"{MAX_UNZIPPED >> 30} GiB or {MAX_MEMBERS:,} files"
                        raise ValueError(f"it holds more than {limit}")
                    source = cast(IO[bytes], archive.extractfile(member))
                    _copy(source, target := top.joinpath(*name), path)
                    kept[name] = member.size, checksums.checksum(target, _crc)
        with weights.caching(f"the files of {path}"), folders.writing(index, top.parent) as file:
            file.write(json.dumps([(name, *own) for name, own in kept.items()]).encode())
    except WeightsError:
        raise
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        is_other = str(error).startswith("file could not be opened")
        reason = "it is no tar or zip archive, or is cut short" if is_other else error
        raise ManifestError(f"{path}: cannot unpack it: {reason}") from None
    return top, list(kept)


def zipped_names(path: Path) -> list[str]:
    """Give no names for what is not a zip archive."""
    with suppress(OSError, ValueError, RuntimeError, zipfile.error), zipfile.ZipFile(path) as each:
        return each.namelist()
    return []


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
                if not _is_copy(target := top.joinpath(*name), member.file_size, member.CRC):
                    with archive.open(member) as source:
                        _copy(source, target, path)
        except WeightsError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, zipfile.error, zlib.error) as error:
            raise ManifestError(f"{path}: cannot unpack it: {error}") from None
    return top, list(members)


def _name(member: zipfile.ZipInfo) -> Name:
    """PowerShell writes names with backslashes."""
    member.filename = member.filename.replace("\\", "/")
    return _parts(member.filename)


def _parts(name: str) -> Name:
    """No name leads out of the folder."""
    return tuple(part for part in name.split("/") if system.is_file_name(part))


def _copy(source: IO[bytes], target: Path, archive: Path) -> None:
    def read() -> bytes:
        try:
            return source.read(1 << 20)
        except OSError as error:  # bzip2 reports damage so, and the cache is not to blame
            raise ValueError(error) from None

    with (
        weights.caching(f"the files of {archive}"),
        folders.writing(target, folders.folder("unpacked")) as file,
    ):
        file.writelines(iter(read, b""))


def _is_copy(path: Path, size: int, crc: int) -> bool:
    try:
        return path.stat().st_size == size and checksums.checksum(path, _crc) == crc
    except OSError:
        return False


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc
