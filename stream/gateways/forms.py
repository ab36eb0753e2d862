"""A body of `multipart/form-data`, read as it comes."""

from collections.abc import Callable

import multipart

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.requests import Request
from voxloom.stream.gateways.uploads import Upload, check_size

MAX_FIELDS = 1 << 20  # bytes of a form, apart from its file
_MAX_PARTS = 20_000


def boundary_of(request: Request, max_upload: int) -> str:
    """Raises if the request is no form, or states a size that is too large."""
    kind, options = multipart.parse_options_header(request.headers.get("content-type", ""))
    if kind != "multipart/form-data" or not options.get("boundary"):
        raise StreamError(
            "message", "the body must be multipart/form-data, with the audio as `file`"
        )
    check_size(request.size - MAX_FIELDS, max_upload)
    return str(options["boundary"])


class Form:
    """Keeps the fields, and hands on the part named `file`. They may come in any order."""

    def __init__(self, boundary: str, begin_file: Callable[[str], Upload]) -> None:
        self._parser = multipart.PushMultipartParser(boundary, max_segment_count=_MAX_PARTS)
        self._begin_file, self._has_file = begin_file, False
        self._fields: list[tuple[str, bytearray]] = []
        self._upload: Upload | None = None  # while its part lasts
        self._size = 0

    def write(self, piece: bytes) -> None:
        """An empty piece is the end."""
        self._size += len(piece)
        try:
            for event in self._parser.parse(piece):
                if isinstance(event, multipart.MultipartSegment):
                    self._begin(event.name, event.filename)
                elif event and self._upload:
                    self._size -= len(event)
                    self._upload.write(bytes(event))
                elif event:
                    self._fields[-1][1].extend(event)
        except multipart.MultipartError as error:
            raise StreamError("message", f"the form is malformed: {str(error)[:200]}") from None
        if self._size > MAX_FIELDS:
            raise StreamError("size", f"a form may take {MAX_FIELDS:,} bytes beside its file")
        if not (piece or self._has_file):
            raise StreamError("option", "file: the form has none, and a URL is never fetched")

    def fields(self) -> list[tuple[str, str]]:
        return [(name, value.decode(errors="replace")) for name, value in self._fields]

    def _begin(self, name: str, filename: str | None) -> None:
        self._upload = None
        if name != "file":
            self._fields.append((name, bytearray()))
        elif self._has_file:
            raise StreamError("option", "file: a form may have only one")
        else:
            self._upload, self._has_file = self._begin_file(filename or ""), True
