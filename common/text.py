"""Make untrusted text safe to store and show, shorten it, and summarize a program's error output."""

import re

CUT_MARK = "… [truncated]"
# The patterns are compiled at first use, and cached by `re`: compiling them here would slow every command.
_UNSTORABLE = "[\0\ud800-\udfff]"
_CONTROLS = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|\r(?!\n)"
# Parses what `failed_items`, `how_it_ended` and `exit_note` write. Stored errors use this wording, so do not change it.
_PROGRAM = (
    r"(?P<tally>[\d,]+ of [\d,]+ items failed\. )?"
    r"[^\n]*?(?:exited with code (?P<code>\d+)|was killed by signal (?P<signal>[^:\n]+)|\(exit code (?P<noted>\d+)\))"
    r": (?=\s*\S)"
)
_COLOURS = r"\x1b(\[[0-9;:]*[mK]|\(B|\]8;[^\x07\x1b\n]*(\x07|\x1b\\))"
_NOISE = r"\s+at .*(:\d+\)?|\(<anonymous>\))( \{)?$|Node\.js v[\d.]+$"
_SIGN_OFF = r"g?make(\[\d+\])?: (\*\*\* \[|Leaving directory)|npm (error|ERR!) A complete log"
_NAMES_ERROR = r"(?i)(error|exception|fatal)( \[?\w+\]?|\[\w+\])?:"
_CAUSE_WITHIN = 10
_LINE_CHARS = 300


def clean(text: str) -> str:
    """Replace NUL and lone surrogates, which SQLite and UTF-8 cannot carry."""
    if text.isascii() and "\0" not in text:
        return text
    return re.sub(_UNSTORABLE, "\ufffd", text)


def visible(text: str) -> str:
    r"""Escape control characters and bidi overrides, as in `\u001b`, so they cannot drive a terminal or reorder text.

    Tabs and line ends stay. JSON and TOML decode such an escape, so output in those formats loses nothing.
    """
    return re.sub(_CONTROLS, lambda found: f"\\u{ord(found[0]):04x}", text)


def cut(text: str, limit: int, mark: str = CUT_MARK) -> str:
    """At most `limit` characters, the mark included."""
    return text if len(text) <= limit else text[: limit - len(mark)] + mark


def one_line(text: str, limit: int, mark: str = CUT_MARK) -> str:
    return cut(" ".join(text.split(maxsplit=limit)), limit, mark)


def dollars(amount: float) -> str:
    """Format an amount, with extra digits below a cent so that it does not read as zero."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}" if 0 < amount < 0.01 else f"${amount:,.2f}"


def failed_items(failed: int, total: int) -> str:
    return f"{failed:,} of {total:,} items failed."


def how_it_ended(code: int) -> str:
    """Describe an exit `code`, which is negative for a signal. The caller may add a colon and the program's output."""
    if code >= 0:
        return f"exited with code {code}"
    from signal import strsignal

    return f"was killed by signal {-code} ({strsignal(-code)})"


def exit_note(code: int) -> str:
    return f"(exit code {code})"


def uncoloured(output: str) -> str:
    """A program's output without the codes for a terminal's colours and links."""
    return re.sub(_COLOURS, "", output)


def last_words(error: str, limit: int) -> str:
    """An error in one line: a program's exit code and the line with the cause, or the start of any other error."""
    if not (lead := re.match(_PROGRAM, error := uncoloured(error))):
        return one_line(error, limit, "…")
    code = lead["code"] or lead["noted"]
    head = (lead["tally"] or "") + (f"Exit code {code}: " if code else f"Signal {lead['signal']}: ")
    lines = _printed_lines(error[lead.end() :])
    return head + _end_of(" ".join(lines[_cause_in(lines)].split()), max(limit - len(head), 2))


def last_lines(error: str, most: int) -> str:
    """An error's first line and its last `most`. For a program, the line with the cause is always among them."""
    if not (lead := re.match(_PROGRAM, error := uncoloured(error))):
        first, *lines = error.strip().split("\n")
        return "\n".join([first + " …" * (len(lines) > most), *lines[-most:]])
    lines = [_end_of(line, _LINE_CHARS) for line in _printed_lines(error[lead.end() :])]
    if len(lines) == 1:
        return lead[0] + lines[0]
    cause, kept = _cause_in(lines), lines[-most:]
    if cause < len(lines) - most:
        kept[0] = f"{lines[cause]} …"
    return "\n".join([lead[0].rstrip() + " …" * (len(lines) > most), *kept])


def only_signs_off(printed: str) -> bool:
    """Whether the output only says that a subcommand failed, as make's `*** [all] Error 1` does."""
    return all(re.match(_SIGN_OFF, line) for line in uncoloured(printed).strip().splitlines())


def _printed_lines(printed: str) -> list[str]:
    """The informative lines, at least one. Stack frames and lines of mere punctuation are dropped."""
    lines = [line.rstrip() for line in printed.splitlines()]
    return [line for line in lines if re.search(r"\w", line) and not re.match(_NOISE, line)] or lines[-1:]


def _cause_in(lines: list[str]) -> int:
    """The index of the last line near the end that names an error, or else of the last that is no `_SIGN_OFF`."""
    latest = [n for n in reversed(range(len(lines))[-_CAUSE_WITHIN:]) if not re.match(_SIGN_OFF, lines[n])]
    return next((n for n in latest if re.search(_NAMES_ERROR, lines[n])), latest[0] if latest else len(lines) - 1)


def _end_of(line: str, limit: int) -> str:
    return line if len(line) <= limit else f"…{line[1 - limit :]}"


def without_output(error: str) -> str:
    """How a program ended, without what it printed. Any other error is returned whole."""
    lead = re.match(_PROGRAM, error)
    return lead[0].rstrip() if lead else error
