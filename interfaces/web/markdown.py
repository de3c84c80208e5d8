"""A model's reply as HTML that runs no script and loads nothing."""

import time
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup

_SCHEMES = ("http://", "https://", "mailto:")
_MOST_S = 1.0
_MOST_CHARS = 1_000_000
_WORD_CHARS = 13
_PHRASE_CHARS = 36


class _TooSlow(Exception):
    pass


@lru_cache(maxsize=64)
def as_html(text: str) -> Markup | None:
    """Render Markdown. None if that takes far more work than any real reply of this length would."""
    return _in_time(_parser().render, text)


@lru_cache(maxsize=64)
def with_links(text: str) -> str:
    """Turn the URLs of a plain text into links, and format nothing else."""
    return ("://" in text and _in_time(_parser("zero").renderInline, text)) or text


def _in_time(render: Callable[[str, dict[str, float]], str], text: str) -> Markup | None:
    deadline = time.thread_time() + min(0.05 + len(text) * 20e-6, _MOST_S)
    try:
        html = render(text, {"deadline": deadline})
    except (_TooSlow, RecursionError):
        return None
    return Markup(html) if len(html) <= _MOST_CHARS else None


class _Renderer(RendererHTML):
    def renderToken(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        token = tokens[idx]
        if token.type.startswith("heading_"):
            # The page's own headings rank above a reply's.
            token.tag = f"h{min(int(token.tag[1]) + 2, 6)}"
        elif token.type == "link_open":
            token.attrs |= {"rel": "noreferrer", "target": "_blank"}
        elif token.type in ("th_open", "td_open"):
            # The content security policy allows no inline style, so the alignment is a class, as the width is.
            alignment = str(token.attrs.pop("style", "")).removeprefix("text-align:")
            chars = sum(len(each.content) for each in tokens[idx + 1].children or ())
            width = "sentence" if chars > _PHRASE_CHARS else "phrase" if chars > _WORD_CHARS else ""
            token.attrs["class"] = f"{alignment} {width}".strip()
        return super().renderToken(tokens, idx, options, env)

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """Render an image as a link. Loading it would leak to its server whatever the reply has put in the URL."""
        token = tokens[idx]
        link = Markup('<a href="{}" rel="noreferrer" target="_blank">Image: {}</a>')
        return str(link.format(token.attrs["src"], token.content or token.attrs["src"]))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(_SCHEMES)


@cache
def _parser(preset: str = "js-default") -> MarkdownIt:
    parser = _Parser(preset, {"breaks": True, "linkify": True}, renderer_cls=_Renderer).enable("linkify")
    # The core rule would take `setup.py` for a URL, and has no deadline. The inline rule links only after `://`.
    parser.core.ruler.disable("linkify")
    # The parser compiles its patterns at first use, which must not count against a reply's deadline.
    parser.renderInline("https://example.com")
    # Reference links could repeat one long URL often enough to fill the memory.
    parser.disable("reference")
    parser.block.ruler.before("table", "deadline", _check_deadline)
    parser.inline.ruler.before("text", "deadline", _check_deadline)
    return parser


def _check_deadline(state: StateBlock | StateInline, *_: object) -> bool:
    """A parser rule that only enforces the deadline. It runs first at each block and at each inline token."""
    if time.thread_time() > state.env["deadline"]:
        raise _TooSlow
    return False
