"""What kind of file an attachment is, whether it is whole, and how many tokens a model will count for it."""

import io
import json
import logging
import math
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from ...common import limits
from ...common.errors import BadInput
from ...common.records import Step
from ...common.templates import marked
from ...common.text import clean, one_line
from ..providers import BYTES_PER_TOKEN
from ..secrets import Secrets
from . import children
from .attempt import exit_failure

TEXT, PDF = "text/plain", "application/pdf"
_IMAGE_STARTS = (b"\x89PNG\r\n", b"\xff\xd8\xff", b"GIF87a", b"GIF89a")
# Providers count an image by its area, and scale down one that is large. A PDF's page counts as an image and its text.
_PIXELS_PER_TOKEN = 750
_IMAGE_TOKENS = range(1100, 12_500)
_PAGE_TOKENS = 1600
# A PDF with less text than this on an average page is a scan, whatever stamps or page numbers it has.
_SCAN_CHARS = 100
_PDF_MEMORY = 2048 * limits.MIB


class File(NamedTuple):
    name: str
    media_type: str
    data: bytes
    tokens: int = 0

    def as_outside_text(self) -> str:
        return marked(f"The file {self.name}:\n{_decoded(self.data)}")


class _Pdf(msgspec.Struct):
    """`scans` has the images of the pages that have no text, each after its page's number."""

    pages: list[str] = []
    scans: list[tuple[int, bytes]] = []
    has_figures: bool = False
    fault: str = ""


def parts(step: Step, contents: Mapping[str, bytes]) -> tuple[str, list[File]]:
    """A step's text with its text files appended, and its images and PDFs. `contents` is keyed by digest."""
    return together(
        step.content, [File(each.name, each.media_type, contents[each.digest]) for each in step.attachments]
    )


def together(text: str, files: list[File]) -> tuple[str, list[File]]:
    texts = (file.as_outside_text() for file in files if file.media_type == TEXT)
    return "\n\n".join([text, *texts]), [file for file in files if file.media_type != TEXT]


def is_media(start: bytes) -> bool:
    """Whether a file with these first bytes is an image or a PDF."""
    return start.startswith((b"%PDF-", *_IMAGE_STARTS)) or (start[:4], start[8:12]) == (b"RIFF", b"WEBP")


def read(name: str, file: BinaryIO) -> bytes:
    data = file.read(limits.ATTACHED_BYTES + 1)
    require_room(name, len(data))
    return data


def require_room(name: str, size: int) -> None:
    """`size` includes the turn's other files."""
    if size > limits.ATTACHED_BYTES:
        most = limits.ATTACHED_BYTES // limits.MIB
        raise BadInput(f"{name} is too large: the files of one turn may come to {most} MiB. Split or shrink it.")


async def checked(name: str, data: bytes, secrets: Secrets) -> File:
    """Raises `BadInput` for a file that no model can take, or that holds a secret."""
    if not is_media(data):
        text, media_type, tokens = _text(name, data), TEXT, 0
    elif data.startswith(b"%PDF-"):
        pages = (await _pdf(name, data, scans=False)).pages
        text, media_type, tokens = "\n".join(pages), PDF, len(pages) * _PAGE_TOKENS
    else:
        return await children.in_thread(_image, name, data)
    if secrets.found_in(text):
        raise BadInput(f"{name} holds a secret, which no agent is given. Take that out of the file.")
    return File(name, media_type, data, tokens + math.ceil(len(text.encode()) / BYTES_PER_TOKEN))


def _decoded(data: bytes) -> str:
    return data.decode(json.detect_encoding(data))


def _text(name: str, data: bytes) -> str:
    if not data:
        raise BadInput(f"{name} is empty.")
    with suppress(UnicodeError):
        if "\0" not in (text := _decoded(data)) and not name.lower().endswith((".pdf", ".png", ".jpg", ".jpeg")):
            return text
    raise BadInput(f"{name} is not a PDF, a PNG, JPEG, GIF or WebP image, or a text file in UTF-8. Convert it.")


def _image(name: str, data: bytes) -> File:
    from PIL import Image, UnidentifiedImageError

    too_large = f"{name} has more than {limits.IMAGE_PIXELS:,} pixels. Scale it down."
    try:
        with Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP")) as image:
            if (pixels := image.width * image.height) > limits.IMAGE_PIXELS:
                raise BadInput(too_large)
            kind = (image.format or "").replace("MPO", "JPEG").lower()  # Cameras add a second picture to a JPEG.
            if kind == "png":
                image.verify()
            else:
                image.draft(None, (1, 1))
                image.load()
    except Image.DecompressionBombError:
        raise BadInput(too_large) from None
    except UnidentifiedImageError:
        raise BadInput(f"{name} is a damaged image.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"{name} is a damaged image: {error}.") from None
    tokens = min(max(pixels // _PIXELS_PER_TOKEN, _IMAGE_TOKENS.start), _IMAGE_TOKENS.stop)
    return File(name, f"image/{kind}", data, tokens)


async def without_pdf(file: File) -> tuple[list[File], str]:
    """Convert a PDF to its text and scanned pages, for a model that takes none. Also warns if figures are lost."""
    if file.media_type != PDF:
        return [file], ""
    pdf = await _pdf(file.name, file.data, scans=True)
    text = "\n\n".join(f"[Page {number}]\n{page}" for number, page in enumerate(pdf.pages, 1)).encode()
    files = [File(file.name, TEXT, text, math.ceil(len(text) / BYTES_PER_TOKEN))]
    files += [await children.in_thread(_image, f"{file.name}, page {number}", scan) for number, scan in pdf.scans]
    require_room(f"What is in {file.name}", sum(len(each.data) for each in files))
    warning = f"The model does not take {file.name} as a PDF, so it got the text without the pictures."
    return files, warning if pdf.has_figures else ""


async def _pdf(name: str, data: bytes, *, scans: bool) -> _Pdf:
    """Even a small PDF can take unbounded time or memory to read, so a child process with limits reads it."""
    printed, asked = bytearray(), msgspec.msgpack.encode((data, scans))
    argv = children.module_argv(__name__)
    ended = await children.run(argv, cwd=Path("/"), env={}, stdin=asked, limit=limits.ERROR_CHARS, tap=printed.extend)
    if ended.code < 0:
        raise BadInput(f"{name} is a PDF that takes over {limits.PDF_CPU_S} s, or too much memory, to read. Split it.")
    if ended.code:
        raise exit_failure(f"The reader of {name}", ended, source="tickwork")
    if (pdf := msgspec.msgpack.decode(printed, type=_Pdf)).fault:
        raise BadInput(f"{name} {pdf.fault}")
    return pdf


def main() -> None:
    """The child process of `_pdf`."""
    import pypdf

    logging.disable()
    resource.setrlimit(resource.RLIMIT_CPU, (limits.PDF_CPU_S, limits.PDF_CPU_S))
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_PDF_MEMORY, _PDF_MEMORY))
    try:
        pdf = _read_pdf(*msgspec.msgpack.decode(sys.stdin.buffer.read()))
    except pypdf.errors.FileNotDecryptedError:
        pdf = _Pdf(fault="is an encrypted PDF. Save it without its password.")
    except BadInput as error:
        pdf = _Pdf(fault=str(error))
    except Exception as error:
        pdf = _Pdf(fault=f"is a PDF that cannot be read: {clean(one_line(str(error) or type(error).__name__, 200))}.")
    sys.stdout.buffer.write(msgspec.msgpack.encode(pdf))


def _read_pdf(data: bytes, with_scans: bool) -> _Pdf:
    import pypdf

    pdf, pages, drawn = _Pdf(), pypdf.PdfReader(io.BytesIO(data)).pages, []
    if not 0 < len(pages) <= limits.PDF_PAGES:
        raise BadInput(f"has {len(pages):,} pages, and a PDF may have 1 to {limits.PDF_PAGES:,}.")
    for page in pages:
        drawn.append(0 if (content := page.get_contents()) is None else len(content.get_data().strip()))
        if sum(drawn) > limits.ATTACHED_BYTES:
            raise BadInput(f"expands to more than {limits.ATTACHED_BYTES // limits.MIB} MiB. Split it.")
        pdf.pages.append(clean(page.extract_text().strip()))
    scanned = sum(map(len, pdf.pages)) < _SCAN_CHARS * len(pages)
    for number, (page, text) in enumerate(zip(pages, pdf.pages, strict=True), 1) if with_scans else ():
        if text and not scanned:
            pdf.has_figures |= len(page.images) > 0
            continue
        for each in page.images:
            assert each.image
            each.image.convert("RGB").save(scan := io.BytesIO(), "JPEG", quality=90)
            pdf.scans.append((number, scan.getvalue()))
        # Such a page may be blank, or have its letters drawn as shapes.
        pdf.has_figures |= bool(drawn[number - 1] and not text and not len(page.images))
    if with_scans and not (pdf.scans or any(pdf.pages)):
        raise BadInput("has no text or scanned page, and the model does not take it as a PDF.")
    return pdf
