"""`python -m benchmarks.limits.bills SIDE DIRECTORY ROWS`: print as JSON what one side is billed for short rows.

The provider is the tests' scripted one. It counts a token for every four characters of a prompt.
"""

import json
import math
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from support.batch_api import BatchApi, Billed, last_text
from support.dialects import Say
from support.model_server import status

from ..checks import require
from ..tickwork_system import Tickwork
from .drains import peer

_QUESTION = "Rate this review from 1 to 5: "
_REVIEW = "Order {:04} came a day late, but the kettle boils very quickly."
_INPUT_USD, _OUTPUT_USD = 1e-6, 5e-6


class _Provider(BatchApi):
    def __init__(self) -> None:
        # Curator learns a provider's limits from its answer to a request with no messages.
        limits = status(400, None, {"x-ratelimit-limit-requests": "30000", "x-ratelimit-limit-tokens": "150000000"})
        super().__init__(lambda request: limits if request.get("messages") == [] else Say("4"))
        self.chars: list[int] = []

    def bill(self, request: dict[str, Any], _: int, output: int, *, batched: bool) -> Any:
        others = [request.get(name) for name in ("tools", "response_format", "text")]
        prompt = [request.get(name) for name in ("instructions", "messages", "input")]
        self.chars.append(chars := _length(prompt) + sum(len(json.dumps(each)) for each in others if each))
        usd = ((tokens := math.ceil(chars / 4)) * _INPUT_USD + output * _OUTPUT_USD) / (2 if batched else 1)
        self.ledger.append(billed := Billed(last_text(request), tokens, output, batched, usd))
        return billed


def _length(part: Any) -> int:
    """Of the text in a prompt, without the JSON around it."""
    if isinstance(part, dict):
        return _length(part.get("content") or part.get("text"))
    return sum(map(_length, part)) if isinstance(part, list) else len(part or "")


def _tickwork(directory: Path, url: str, reviews: list[str], *flags: str) -> int:
    (rows := directory / "rows.tsv").write_text("\n".join(["id\ttext", *(f"{n}\t{r}" for n, r in enumerate(reviews))]))
    agent = {"provider": "openai", "url": url, "model": "gpt-4o-mini"}
    with closing(Tickwork(directory, serve=False, settings={"agents": {"default": agent}})) as system:
        system.run("task", "create", "--from", rows, "--group", "rows", *flags, _QUESTION + "{{text}}")
        system.run("task", "run", "--group", "rows")
        return system.results()


def _peer(name: str, directory: Path, url: str, reviews: list[str]) -> int:
    address = url.removeprefix("http://").removesuffix("/v1")
    with peer(name, directory, address, [_QUESTION + review for review in reviews]) as (process, finished):
        process.wait(120)
        return finished()


if __name__ == "__main__":
    side, root, count = sys.argv[1:]
    texts = [_REVIEW.format(number) for number in range(int(count))]
    with _Provider() as provider:
        if side.startswith("tickwork"):
            done = _tickwork(Path(root), provider.url, texts, *(("--by", "6h") if side == "tickwork-by" else ()))
        else:
            done = _peer(side, Path(root), provider.url, texts)
    require(done == len(texts), f"{side} finishes every row")
    figures = {"Characters sent for a row": sum(provider.chars) / done, "Calls": len(provider.ledger)}
    print(json.dumps({side: figures | {"Billed, $": provider.usd}}))
