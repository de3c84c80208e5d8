"""Make outside text safe to store and to show, keep it within a size, and word an amount of money."""

import re

CUT_MARK = "… [truncated]"
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|\r(?!\n)")
# Reads what `failed_items`, `how_it_ended` and `exit_note` write. Stored errors have these words, so keep them.
_PROGRAM = re.compile(
    r"(?P<tally>[\d,]+ of [\d,]+ items failed\. )?"
    r"[^\n]*?(?:exited with code \d+|was killed by signal [^:\n]+|\(exit code \d+\)): (?=\S)"
)


def clean(text: str) -> str:
    """Replace NUL and lone surrogates, which SQLite and UTF-8 cannot carry."""
    if text.isascii() and "\0" not in text:
        return text
    return _UNSTORABLE.sub("\ufffd", text)


def visible(text: str) -> str:
    r"""Write out controls and bidi overrides, as in `\u001b`, so that they cannot steer a terminal or reorder a line.

    Tabs and line ends stay. JSON and TOML read such an escape back, so encoded output loses nothing.
    """
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def cut(text: str, limit: int, mark: str = CUT_MARK) -> str:
    """At most `limit` characters, the mark included."""
    return text if len(text) <= limit else text[: limit - len(mark)] + mark


def one_line(text: str, limit: int, mark: str = CUT_MARK) -> str:
    return cut(" ".join(text.split(maxsplit=limit)), limit, mark)


def dollars(amount: float) -> str:
    """An amount below a cent must not read as nothing."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def failed_items(failed: int, total: int) -> str:
    return f"{failed:,} of {total:,} items failed."


def how_it_ended(code: int) -> str:
    """`code` is negative for a signal. What the program printed may follow after a colon."""
    if code >= 0:
        return f"exited with code {code}"
    from signal import strsignal

    return f"was killed by signal {-code} ({strsignal(-code)})"


def exit_note(code: int) -> str:
    return f"(exit code {code})"


def last_words(error: str, limit: int) -> str:
    """A program gives the cause in the last line that it prints. Any other error begins with it."""
    if not (lead := _PROGRAM.match(error)):
        return one_line(error, limit, "…")
    lines = error[lead.end() :].splitlines()
    # A closing bracket or a row of dashes says nothing.
    last = " ".join(next((line for line in reversed(lines) if re.search(r"\w", line)), error).split())
    tally = lead["tally"] or ""
    room = max(limit - len(tally), 2)
    return tally + (last if len(last) <= room else f"…{last[1 - room :]}")


def without_output(error: str) -> str:
    """How a program ended, without what it printed. Any other error is given whole."""
    lead = _PROGRAM.match(error)
    return lead[0].rstrip() if lead else error
