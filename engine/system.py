"""What Linux, macOS and Windows do differently. Other modules at most ask `LINUX` or `WINDOWS`."""

import ctypes
import errno
import mmap
import os
import re
import shlex
import signal
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import platformdirs

LINUX = sys.platform == "linux"
WINDOWS = sys.platform == "win32"


def default_cache() -> Path:
    return platformdirs.user_cache_path("voxloom", appauthor=False)


def is_closed_pipe(error: BaseException) -> bool:
    """Say whether an error means that the reader of our output has gone."""
    if WINDOWS and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename == "standard output" and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def huge_pages(size: int, reserve: bool = True) -> mmap.mmap | None:
    """Map zeroed memory that may lie on huge pages, or give None where there are none.

    Addresses that are not reserved may exceed the memory that the machine has.
    """
    if sys.platform == "linux":
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | (0 if reserve else no_reserve))
        with suppress(OSError):  # Linux may be built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages
    return None


def allowed_cores() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def allow_cores(cores: set[int]) -> None:
    """Keep this thread, and the threads that it starts, on these cores where that can be done."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)


if sys.platform != "win32":
    import fcntl
    import resource
    import termios

    DELETE_ON_CLOSE = 0  # A flag for `os.open`, needed only where an open file cannot be removed.
    NO_FOLLOW = os.O_NOFOLLOW
    SCRATCH_MODE = 0o700

    def python_child(
        environment: dict[str, str], files: Sequence[int], sockets: Sequence[int]
    ) -> dict[str, Any]:
        """Give `Popen`'s options for a child that may be lent these, and does not hear Ctrl-C."""
        return {"env": environment, "pass_fds": [*files, *sockets], "process_group": 0}

    def lend_file(descriptor: int) -> int:
        """Give what such a child passes to `borrow_file`."""
        return descriptor

    def borrow_file(loan: int) -> int:
        return loan

    def lend_socket(descriptor: int, child: int) -> str:
        """Give what the child with this process id passes to `borrow_socket`."""
        return str(descriptor)

    def borrow_socket(loan: str) -> socket.socket:
        return socket.socket(fileno=int(loan))

    def terminate_self() -> None:
        """Send this process SIGTERM, from any thread."""
        os.kill(os.getpid(), signal.SIGTERM)

    def was_killed(status: int) -> bool:
        return status < 0

    def after_fork(callback: Callable[[], None]) -> None:
        os.register_at_fork(after_in_child=callback)

    def quote(argument: str) -> str:
        return shlex.quote(argument)

    def command_in(folder: Path, line: str) -> str:
        """Make a shell command run in this folder."""
        return f"cd {quote(str(folder))} && {line}"

    def native_name(path: Path) -> str | bytes:
        """Give a path in the form in which any name reaches a C library whole."""
        return os.fsencode(path)

    def is_file_name(name: str) -> bool:
        """Say whether a part of a path, between slashes, names a plain file in its folder."""
        return name not in ("", ".", "..")

    def replace(source: Path, target: Path | str) -> None:
        source.replace(target)

    def secret_path(cache: Path, suffix: str) -> Path:
        """Give the place of a file that only this user may read."""
        return cache / f"user-{os.geteuid()}{suffix}"

    def is_private(file: IO[bytes]) -> bool:
        status = os.fstat(file.fileno())
        return status.st_uid == os.geteuid() and not status.st_mode & 0o077

    def make_private(file: IO[bytes]) -> None:
        os.fchmod(file.fileno(), 0o600)

    def open_files(wanted: int) -> int:
        """Raise the limit of open files towards `wanted`, and say how many of those are allowed."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # macOS grants less than it says.
                granted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (granted, hard))
                soft = granted
            return soft
        return wanted

    def bytes_waiting(file: IO[bytes]) -> int:
        """Count the bytes that can surely be read from a pipe without waiting."""
        return int.from_bytes(fcntl.ioctl(file.fileno(), termios.FIONREAD, bytes(4)), sys.byteorder)

    def release(pages: mmap.mmap, start: int, size: int) -> None:
        """Let the system take back the memory of these pages."""
        pages.madvise(mmap.MADV_DONTNEED, start, size)

    def c_function(name: str) -> Any:
        """Give a function of the C library, or None if it has no such function."""
        return getattr(ctypes.CDLL(None), name, None)

    def runtime_functions() -> dict[str, Any]:
        """Give what generated code may call without naming it, beyond the C library."""
        return {}

    def prepare_console() -> None:
        pass

else:
    import msvcrt

    DELETE_ON_CLOSE = os.O_TEMPORARY
    NO_FOLLOW = 0
    SCRATCH_MODE = 0o777  # Files that are moved out of a private folder would stay private.
    _SHARING_PATIENCE = 2.0  # seconds

    def python_child(
        environment: dict[str, str], files: Sequence[int], sockets: Sequence[int]
    ) -> dict[str, Any]:
        """A virtual environment's python.exe only starts the real one, under another process id."""
        for handle in (handles := [*map(lend_file, files)]):
            os.set_handle_inheritable(handle, True)
        return {
            "executable": vars(sys)["_base_executable"],
            "env": environment | {"__PYVENV_LAUNCHER__": sys.executable},
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }

    def lend_file(descriptor: int) -> int:
        return msvcrt.get_osfhandle(descriptor)

    def borrow_file(loan: int) -> int:
        return msvcrt.open_osfhandle(loan, os.O_RDWR)

    def lend_socket(descriptor: int, child: int) -> str:
        own = socket.socket(fileno=descriptor)
        try:
            return own.share(child).hex()
        finally:
            own.detach()

    def borrow_socket(loan: str) -> socket.socket:
        return socket.fromshare(bytes.fromhex(loan))

    def terminate_self() -> None:
        signal.raise_signal(signal.SIGTERM)  # `os.kill` would run no handler.

    def was_killed(status: int) -> bool:
        return status != 0  # Whoever kills a process chooses its status.

    def after_fork(callback: Callable[[], None]) -> None:
        pass

    def quote(argument: str) -> str:
        return subprocess.list2cmdline([argument])

    def command_in(folder: Path, line: str) -> str:
        return f'cd /d "{folder}" && {line}'

    def native_name(path: Path) -> str | bytes:
        return str(path)

    def is_file_name(name: str) -> bool:
        """A colon names a drive or a hidden stream, and the dots that end a name are dropped."""
        device = re.match(r"(?i)(CON|CON(IN|OUT)\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\.|$)", name)
        return bool(name) and not device and not re.search(r'[\0-\x1f<>:"\\|?*]|[. ]$', name)

    def replace(source: Path, target: Path | str) -> None:
        """An open file cannot be replaced, and virus scanners open new files for a moment."""
        deadline = time.monotonic() + _SHARING_PATIENCE
        while True:
            try:
                source.replace(target)
                return
            except PermissionError as error:
                if time.monotonic() > deadline:
                    cause = "it is read-only, or open in another program"
                    raise PermissionError(error.errno, cause, str(target)) from None
            time.sleep(0.05)

    def secret_path(cache: Path, suffix: str) -> Path:
        """Modes mean nothing here, so it lies in the user's profile, which others cannot read."""
        return default_cache() / f"user{suffix}"

    def is_private(file: IO[bytes]) -> bool:
        return True

    def make_private(file: IO[bytes]) -> None:
        pass

    def open_files(wanted: int) -> int:
        return wanted

    def bytes_waiting(file: IO[bytes]) -> int:
        return 0

    def release(pages: mmap.mmap, start: int, size: int) -> None:
        pass

    def c_function(name: str) -> Any:
        exported = {"timespec_get": "_timespec64_get"}.get(name, name)
        return getattr(ctypes.CDLL("ucrtbase"), exported, None)

    def runtime_functions() -> dict[str, Any]:
        """A function whose frame is larger than a page calls this, to grow the stack in order."""
        return {"__chkstk": ctypes.WinDLL("ntdll")["__chkstk"]}

    def prepare_console() -> None:
        """Pipes and files get UTF-8 and not the ANSI code page, and consoles obey escapes."""
        kernel, escapes, mode = ctypes.WinDLL("kernel32"), 0x4, ctypes.c_ulong()
        for stream in filter(None, [sys.__stdout__, sys.__stderr__]):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
            if kernel.GetConsoleMode(handle, ctypes.byref(mode)):
                kernel.SetConsoleMode(handle, mode.value | escapes)
