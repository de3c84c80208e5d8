"""Images and PDFs, made on the spot."""

import io
import json
from base64 import b64encode, urlsafe_b64encode

import pypdf
from PIL import Image, ImageDraw, ImageFont
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def image(text="42", kind="PNG", size=(400, 200)):
    """Black words on white. As a PDF, it is a scan with no text."""
    page = Image.new("RGB", size, "white")
    ImageDraw.Draw(page).text((size[0] / 2, size[1] / 2), text, "black", ImageFont.load_default(56), "mm")
    page.save(saved := io.BytesIO(), kind)
    return saved.getvalue()


def pdf(*pages, password=None, padding=0):
    """A page for each text. `padding` is white space, which takes next to no room in the file."""
    writer = pypdf.PdfWriter()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        font = _names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
        page[NameObject("/Resources")] = _names(Font=_names(F1=font))
        content.set_data(f"BT /F1 12 Tf 50 700 Td{' ' * padding} ({text}) Tj ET".encode())
        page.replace_contents(content.flate_encode())
    if password:
        writer.encrypt(password)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def _names(**entries):
    return DictionaryObject({NameObject(f"/{name}"): value for name, value in entries.items()})


def has(request, data):
    """Whether a request to any provider carries these bytes."""
    sent = json.dumps(request)
    return any(encode(data).decode().rstrip("=") in sent for encode in (b64encode, urlsafe_b64encode))
