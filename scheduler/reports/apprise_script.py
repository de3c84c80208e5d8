"""The child process that runs Apprise. Each line of input has `attempt`'s arguments as JSON, and gets its result."""

import json
import re
import sys

import apprise
from apprise.attachment.memory import AttachMemory

SHORT_MESSAGE_CHARS = 1000


def attempt(url: str, text: str | None, file: tuple[str, str] | None) -> str | int:
    """Send the text and the file, which is a name and its content. With no text, only check the URL.

    Returns `ok`, a word for the cause, or an HTTP status. Apprise's own messages can quote the URL, so none is passed
    on.
    """
    sender = apprise.Apprise()
    if not sender.add(url):
        return "url"
    if text is None or (file and not any(service.attachment_support for service in sender)):
        return "ok"
    for service in sender:
        # By default Apprise sends a long text whole, and a service with a lower limit refuses it.
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
            costs_by_the_part = service.body_maxlen < SHORT_MESSAGE_CHARS
            service.overflow_mode = apprise.OverflowMode.TRUNCATE if costs_by_the_part else apprise.OverflowMode.SPLIT
    subject = text.partition("\n")[0] if url.lower().startswith("mailto") else ""
    attach = file and AttachMemory(content=file[1], name=file[0], mimetype="text/plain")
    with apprise.LogCapture(level=apprise.logging.WARNING) as log:  # type: ignore[no-untyped-call]
        if sender.notify(body=text, title=subject, body_format=apprise.NotifyFormat.TEXT, attach=attach):
            return "ok"
        said = log.getvalue()
    if status := re.search(r"error=([1-5]\d\d)\b", said):
        return int(status[1])
    return "connection" if "connection error" in said.lower() else "unknown"


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        print(json.dumps(attempt(*json.loads(line))), file=answers, flush=True)
