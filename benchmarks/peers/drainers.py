"""`drainers.py PEER URL ROWS FINISHED`: a peer asks a model about each line of ROWS, with its defaults but as noted.

It writes how many rows were answered to FINISHED. It runs in the peers' own environment, so it imports nothing of ours.
"""

import asyncio
import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

MODEL = "gpt-4o-mini"
# The SDK has no bound of its own on calls in flight, so this stands for the semaphore that its users write.
SDK_AT_ONCE = 64


def curator(url: str, prompts: list[str], *, batch: bool = False) -> int:
    litellm = find_spec("litellm")
    assert litellm and litellm.origin
    os.environ["TIKTOKEN_CACHE_DIR"] = str(Path(litellm.origin).parent / "litellm_core_utils" / "tokenizers")
    os.environ |= {"TELEMETRY_ENABLED": "False", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    from bespokelabs.curator import LLM

    # By default one failed row makes it raise, and return none of the others.
    settings = {"base_url": url, "require_all_responses": False} | ({"batch_check_interval": 1} if batch else {})
    llm = LLM(MODEL, backend="openai", backend_params=settings, batch=batch)
    return len(llm(prompts).dataset)


def deluge(url: str, prompts: list[str]) -> int:
    from lm_deluge import LLMClient
    from lm_deluge.models import register_model

    register_model("bench", MODEL, url, "OPENAI_API_KEY")
    # Its default of 100,000 tokens a minute would hold it to 3 calls a second, whatever the provider allows.
    answers = LLMClient("bench", max_tokens_per_minute=10**9).process_prompts_sync(prompts, show_progress=False)
    return sum(bool(answer and answer.completion) for answer in answers)


def sdk(url: str, prompts: list[str]) -> int:
    import openai

    client, room = openai.AsyncOpenAI(base_url=url), asyncio.Semaphore(SDK_AT_ONCE)

    async def ask(prompt: str) -> bool:
        async with room:
            try:
                await client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": prompt}])
            except openai.APIError:
                return False
            return True

    async def ask_all() -> int:
        return sum(await asyncio.gather(*map(ask, prompts)))

    return asyncio.run(ask_all())


if __name__ == "__main__":
    peer, url, rows, finished = sys.argv[1:]
    drain = {"curator": curator, "curator-batch": partial(curator, batch=True), "deluge": deluge, "sdk": sdk}[peer]
    Path(finished).write_text(str(drain(url, Path(rows).read_text().splitlines())))
