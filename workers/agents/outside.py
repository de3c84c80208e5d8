"""Keep text that came from outside, such as a webhook's body, apart from the owner's words."""

import re
from collections.abc import Callable

from ..protocol import Input, TurnSpec
from ..turn.attempt import Attempt, paragraphs

TAG = "outside-data"
_FORGED_TAG = re.compile(rf"<(?=[\s/]*{TAG})", re.IGNORECASE)


def replace_spans(turn: TurnSpec, replace: Callable[[str], str]) -> str:
    """The message, with each piece of outside text passed through `replace`."""
    parts = []
    position = 0
    for start, end in sorted(turn.outside):
        start = max(start, position)
        if start < end:
            parts += [turn.message[position:start], replace(turn.message[start:end])]
            position = end
    return "".join(parts) + turn.message[position:]


def marked(text: str) -> str:
    return f"<{TAG}>{_FORGED_TAG.sub('&lt;', text)}</{TAG}>"


def for_model(attempt: Attempt) -> str:
    """The message and what the task was handed, with all that is not the owner's words marked."""
    turn = attempt.turn
    # An item that stands in the message is not given twice.
    handed = [_labelled(each) for each in attempt.go.inputs if each.text and (each.source or not turn.outside)]
    return paragraphs(replace_spans(turn, marked), *handed)


def _labelled(handed: Input) -> str:
    if handed.source is None:
        return f"The item:\n{marked(handed.text)}"
    # The source may be a key from a file, so it is outside text too.
    return marked(f"The {'error' if handed.failed else 'reply'} of {handed.source}:\n{handed.text}")
