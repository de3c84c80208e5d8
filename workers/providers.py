"""The providers that an agent may name, and the record of a rate limit that one announces."""

import re
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

BYTES_PER_TOKEN = 4
"""An estimate, for text that no server has counted."""
REPORTS_COST = "openrouter.ai"
"""The host that is known to give each call's cost."""
TIERS = ("priority", "flex", "ultrafast", "fast")
"""The levels of service that have prices of their own. Anthropic's fast mode is `fast`."""
BATCH_TIER = "batch"
"""The tier of a call that went through a provider's batch API. No request asks for it by name."""


class Provider(Struct, frozen=True):
    library_name: str | None
    """The provider's name in pydantic-ai. None if our own OpenAI-compatible client is used."""
    key_variable: str | None
    url: str | None = None
    """The default base URL. If None, the agent's `url` supplies it, or a cloud's SDK finds it."""
    path: str = ""
    """The path from `url` to the OpenAI-style routes, such as the list of models."""
    account_path: str | None = None
    """Not None if each account has its own address. It is the path that the SDK needs after a bare host."""
    extra: tuple[str, str] | None = None
    """The extra of pydantic-ai-slim that Tickwork does not install, and a module that it brings."""
    http: Literal["httpx2", "httpx"] | None = "httpx2"
    """The HTTP package whose client the SDK accepts. None if the SDK connects by itself and has no retry setting."""
    url_argument: str = "base_url"
    key_argument: str = "api_key"
    listed_at: str | None = None
    """The address under which its prices are published, where it has no `url`."""
    sign_in: tuple[str, ...] = ()
    """The variables with which a cloud's SDK signs in. All are optional, since the SDK also reads its own files."""
    free: bool = False
    """It runs models on the owner's own machines."""
    batches: bool = False
    """Tickwork can use its batch API, which takes half the price."""

    def base(self, url: str | None) -> str | None:
        """The address for the SDK. Users often include the path that the SDK adds, or part of it, so strip that."""
        if not url:
            return self.url
        url = url.rstrip("/").removesuffix("/chat/completions")
        parts = urlsplit(url)
        # Azure's portal also shows a deployment's whole route, which is of its older API.
        if self.account_path and (parts.path in ("", "/openai") or parts.path.startswith("/openai/deployments/")):
            return parts._replace(path=self.account_path, query="").geturl()
        if not self.path:
            return url
        ends = (self.path, self.path.rpartition("/")[0], "/v1")
        return url.removesuffix(next((end for end in ends if end and url.endswith(end)), ""))


OFFERED = {
    "openai": Provider("openai", "OPENAI_API_KEY", "https://api.openai.com/v1", batches=True),
    "anthropic": Provider("anthropic", "ANTHROPIC_API_KEY", "https://api.anthropic.com", "/v1", batches=True),
    "openrouter": Provider("openrouter", "OPENROUTER_API_KEY", "https://openrouter.ai/api/v1"),
    "gemini": Provider("google", "GEMINI_API_KEY", "https://generativelanguage.googleapis.com", "/v1beta/openai"),
    "groq": Provider("groq", "GROQ_API_KEY", "https://api.groq.com", "/openai/v1", http="httpx"),
    "mistral": Provider("mistral", "MISTRAL_API_KEY", "https://api.mistral.ai", "/v1"),
    "deepseek": Provider("deepseek", "DEEPSEEK_API_KEY", "https://api.deepseek.com/v1"),
    # The library's own route to xAI is gRPC, which takes no url and shows no response headers.
    "xai": Provider("openai-chat", "XAI_API_KEY", "https://api.x.ai/v1"),
}
"""The providers that `init` offers."""

_AWS = "https://bedrock-runtime.us-east-1.amazonaws.com"
_AWS_SIGN_IN = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
    *("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION"),
)
_GOOGLE_SIGN_IN = ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION")
_AZURE = Provider("azure", "AZURE_OPENAI_API_KEY", account_path="/openai/v1", url_argument="azure_endpoint")
_CLOUDFLARE = "https://api.cloudflare.com/client/v4/accounts/any/ai"

PROVIDERS = OFFERED | {
    "alibaba": Provider("alibaba", "ALIBABA_API_KEY", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
    "azure": _AZURE,
    "azure-responses": replace(_AZURE, library_name="azure-responses"),
    "bedrock": Provider("bedrock", None, extra=("bedrock", "boto3"), http=None, listed_at=_AWS, sign_in=_AWS_SIGN_IN),
    "bedrock-mantle": Provider(
        "bedrock-mantle", None, extra=("bedrock-mantle", "botocore"), listed_at=_AWS, sign_in=_AWS_SIGN_IN
    ),
    "cerebras": Provider("cerebras", "CEREBRAS_API_KEY", "https://api.cerebras.ai/v1"),
    "cloudflare": Provider("cloudflare", "CLOUDFLARE_API_TOKEN", path="/ai/v1", account_path="", listed_at=_CLOUDFLARE),
    "cohere": Provider(
        "cohere", "CO_API_KEY", "https://api.cohere.com", "/v2", extra=("cohere", "cohere"), http="httpx"
    ),
    "crusoe": Provider("crusoe", "CRUSOE_API_KEY", "https://api.inference.crusoecloud.com/v1"),
    "fireworks": Provider("fireworks", "FIREWORKS_API_KEY", "https://api.fireworks.ai/inference/v1"),
    "github-copilot": Provider("github-copilot", "GITHUB_COPILOT_API_KEY", "https://api.githubcopilot.com"),
    "google": OFFERED["gemini"],
    "google-cloud": Provider("google-cloud", None, path="/v1beta1", sign_in=_GOOGLE_SIGN_IN),
    "heroku": Provider("heroku", "HEROKU_INFERENCE_KEY", "https://us.inference.heroku.com/v1"),
    "huggingface": Provider(None, "HF_TOKEN", "https://router.huggingface.co/v1"),
    "litellm": Provider(None, None, "http://127.0.0.1:4000/v1"),
    "meta": Provider("meta", "META_API_KEY", "https://api.meta.ai/v1"),
    "moonshotai": Provider("moonshotai", "MOONSHOTAI_API_KEY", "https://api.moonshot.ai/v1"),
    "nebius": Provider("nebius", "NEBIUS_API_KEY", "https://api.studio.nebius.com/v1"),
    "ollama": Provider(None, None, "http://127.0.0.1:11434/v1", free=True),
    "openai-chat": Provider("openai-chat", "OPENAI_API_KEY", "https://api.openai.com/v1"),
    "otari": Provider("otari", "OTARI_API_KEY", "https://api.otari.ai/api/v1"),
    "ovhcloud": Provider("ovhcloud", "OVHCLOUD_API_KEY", "https://oai.endpoints.kepler.ai.cloud.ovh.net/v1"),
    "sambanova": Provider("sambanova", "SAMBANOVA_API_KEY", "https://api.sambanova.ai/v1"),
    "snowflake": Provider("snowflake", "SNOWFLAKE_TOKEN", account_path="/api/v2/cortex/v1", key_argument="token"),
    "stav": Provider("stav", "STAV_API_KEY", "https://api.stav.ai/v1"),
    "together": Provider("together", "TOGETHER_API_KEY", "https://api.together.xyz/v1"),
    "vercel": Provider("vercel", "VERCEL_AI_GATEWAY_API_KEY", "https://ai-gateway.vercel.sh/v1"),
    "vllm": Provider(None, None, "http://127.0.0.1:8000/v1", free=True),
    "zai": Provider("zai", "ZAI_API_KEY", "https://api.z.ai/api/paas/v4"),
}

# Providers that need an extra are left out, since a plain url works without one. On a shared host, the first wins.
_BY_HOST = {
    urlsplit(provider.url).hostname: provider
    for provider in reversed(PROVIDERS.values())
    if provider.url and provider.key_variable and not provider.extra
}


@lru_cache(maxsize=256)
def at(url: str) -> Provider | None:
    return _BY_HOST.get(urlsplit(url).hostname)


def lack(provider: Provider, url: str | None) -> str | None:
    """An error message if the provider needs an address or an SDK that is missing."""
    from importlib.util import find_spec

    if provider.account_path is not None and not url:
        return f"The provider {provider.library_name} needs your account's address. Give it as the agent's url."
    if not provider.extra or find_spec(provider.extra[1]):
        return None
    extra, module = provider.extra
    return f"The provider {provider.library_name} needs {module}. Run: pip install 'pydantic-ai-slim[{extra}]'"


def tier_in(*values: object) -> str | None:
    """The tier that these fields name, in any provider's spelling, such as ON_DEMAND_FLEX. None is the standard one."""
    found = re.search("|".join(TIERS), str(values).lower())
    return found[0] if found else None


Unit = Literal["requests", "tokens", "input-tokens", "output-tokens"]


class Quota(Struct, array_like=True, frozen=True, gc=False):
    """One announced rate limit. `reset_ms` is the time until it is fully replenished. `window_ms` may be unknown."""

    unit: Unit
    limit: int
    remaining: int | None = None
    reset_ms: int | None = None
    window_ms: int | None = None
