"""Notice where a turn has made its check easier to pass. This goes by common conventions, so it only warns."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from .checkout import Checkout

_TEST_FILE = re.compile(r"(^|[/_.-])(tests?|specs?)([/_.-]|$)|[a-z]Tests?\.")
_TEST = re.compile(
    r"\b(?:def|func|void|function) +([Tt]est\w*)|#\[(?:\w+::)?test\]\s*(?:async )?fn (\w+)"
    r"""|^[ \t]*(?:it|test)[( ](?:"([^"\n]+)|'([^'\n]+))""",
    re.MULTILINE,
)
# The first word of a command, or what an interpreter is given to run.
_RUN = re.compile(
    r"(?:^|[;&|(\n]|\b(?:(?:ba|da|z)?sh|python[\d.]*|node|ruby|perl|source|exec|run)(?: +-\w+)* )"
    r"""\s*(?:\w+=\S* +)*["']?(?=([\w./-]+))"""
)
_SCRIPT_OF = {"make": "Makefile", "just": "justfile", "tox": "tox.ini", "nox": "noxfile.py"}


def warnings(checkout: Checkout, command: str, changed: Collection[tuple[str, str]]) -> Iterator[str]:
    scripts = {os.path.normpath(checkout.workdir / _SCRIPT_OF.get(word, word)) for word in _RUN.findall(command)}
    had, has = dict[str, str](), set[str]()
    for part, path in sorted(changed):
        name = str(Path(part, path))
        if str(checkout.top / name) in scripts:
            yield f"The check passed after the turn changed its script, {name}."
        elif _TEST_FILE.search(path) or path.endswith(".rs"):
            before, after = checkout.before_and_after(part, path)
            had |= dict.fromkeys(_tests(path, before), name)
            has |= _tests(path, after)
    if lost := sorted({name for test, name in had.items() if test not in has}):
        yield f"The check passed after the turn deleted tests from {', '.join(lost)}."


def _tests(path: str, text: str | None) -> set[str]:
    """The names of a file's tests, so that a moved test is not taken for deleted. Failing that, the file's name."""
    if text is None:
        return set()
    names = {"".join(groups) for groups in _TEST.findall(text)}
    return names or ({Path(path).name} if _TEST_FILE.search(path) else set())
