"""Which requests may be sent a second time. Whatever is not known here is left as on stock.

The tables were checked against the source of the official plugins, release 1.8.9. The long ones
are compiled on first use, to keep the import quick.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

from livekit.agents import llm, stt

from .hedging import own_hedge_delay

# Their classes dial a hosted service, at an address that is fixed or in one of `_ADDRESS_FIELDS`.
# Left out: langchain (runs a graph), perplexity (always searches), and those that serve the user's
# own deployment or hide their address.
_PLUGINS = (
    r"livekit\.plugins\.(anthropic|assemblyai|asyncai|aws|azure|baseten|bland|cambai|cartesia"
    r"|cerebras|deepgram|elevenlabs|fal|fireworksai|fishaudio|gladia|gnani|google|gradium|groq|hume"
    r"|inworld|lmnt|meta|minimax|mistralai|murf|nabrah|neuphonic|nvidia|openai|resemble|respeecher"
    r"|rime|sarvam|simplismart|smallestai|soniox|speechify|speechmatics|spitch|upliftai|vakyam"
    r"|xai)\.(?!aiplatform)"
)
_FIXED_ADDRESS = r"livekit\.plugins\.(aws|azure|fal|google|lmnt|resemble|xai)\."
_ALWAYS = re.compile(r"livekit\.(agents\.inference|plugins\.faults)\.")
_ADDRESS_FIELDS = [
    *("_base_url", "_ws_base_url", "_ws_url", "_url", "_model_endpoint", "_ws._base_url"),
    *("_opts.base_url", "_opts.endpoint_url", "_opts.ws_url", "_opts.websocket_url"),
    *("_opts.server", "_opts.speech_endpoint", "_config.speech_endpoint", "_config.speech_host"),
    *("_opts.http_options.base_url", "_client._api_client._http_options.base_url"),
    *("_client.base_url", "_client.sdk_configuration.server_url"),
]
# Where those plugins point by themselves. Not Letta, which runs an agent, nor a local Ollama.
_HOSTED = (
    r"(.+\.)?((anthropic|assemblyai|async|cometapi|deepgram|deepseek|googleapis|groq|nebius"
    r"|neuphonic|openai|respeecher|soniox|speechmatics|telnyx|nvcf\.nvidia)\.com"
    r"|(bland|camb|cartesia|cerebras|fireworks|gradium|hume|inworld|meta|mistral|murf|nabrah"
    r"|openrouter|rime|sambanova|sarvam|smallest|speechify|vachana|vakyam|x)\.ai"
    r"|(elevenlabs|gladia|minimax)\.io|inference\.baseten\.co|fish\.audio|ai\.cloud\.ovh\.net"
    r"|octoai\.run|simplismart\.live|spitch\.app|together\.xyz|upliftai\.org)"
)
# The OpenAI plugin's chat client can be pointed at anything, so only its own choices count.
_OPENAI_HOSTS = (
    r"(.+\.)?((cometapi|deepseek|nebius|openai|telnyx)\.com|ai\.cloud\.ovh\.net|octoai\.run"
    r"|(cerebras|fireworks|openrouter|sambanova|x)\.ai|together\.xyz)"
)
_AZURE_HOSTS = (
    r".+\.((openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)|cognitive\.microsoft\.com)"
)
# Below the root of a vendor's API there may be an assistant, or the user's own deployment.
_API_ROOT = r"(/(api|inference|openai|ai|responses|v\d\w*))*/?"

# Models and request options with which the provider runs tools or keeps a conversation.
_MODELS_WITH_TOOLS = re.compile(
    r"compound|search|sonar|:online|@preset|perplexity/|endpoints/|^ag[:_]"
)
_OPTIONS_WITH_EFFECTS = (
    *("tools", "plugins", "mcp_servers", "data_sources", "web_search_options"),
    *("search_parameters", "store", "conversation", "previous_response_id"),
)


def may_race(
    adapter: object, provider: Any, tools: Sequence[object] = (), extra_kwargs: object = None
) -> bool:
    """Whether this provider and another may both be given one request."""
    if not isinstance(provider, llm.LLM) or is_vouched_for(adapter):
        return True
    if type(provider) is llm.FallbackAdapter:
        return all(may_race(provider, p, tools, extra_kwargs) for p in provider._llm_instances)
    return may_ask_twice(provider, tools, extra_kwargs)


def may_ask_twice(provider: Any, tools: Sequence[object] = (), extra_kwargs: object = None) -> bool:
    """Whether this provider may be given a request while it is still working on the same one."""
    if type(provider).__module__.startswith("livekit.agents."):
        for field in ("_wrapped_tts", "_stt"):  # upstream's stream adapters
            if wrapped := getattr(provider, field, None):
                return may_ask_twice(wrapped)
    if isinstance(provider, llm.LLM) and _has_effects(provider, tools, extra_kwargs):
        return False
    if isinstance(provider, stt.STT) and provider.capabilities.diarization:
        return False  # a new connection numbers the speakers afresh
    return _is_hosted(provider)


@functools.cache
def is_official(module: str) -> bool:
    """A quick first test: the classes of any other module are never asked twice."""
    return bool(_ALWAYS.match(module) or re.match(_PLUGINS, module))


def is_vouched_for(adapter: object) -> bool:
    """By `set_hedge_delay`. A delay of `inf` asks for no race, so it vouches for nothing."""
    return own_hedge_delay(adapter) not in (None, math.inf)


def _is_hosted(provider: Any) -> bool:
    module = type(provider).__module__  # a subclass has its own
    if _ALWAYS.match(module):
        return True
    if not re.match(_PLUGINS, module):
        return False
    client = type(getattr(provider, "_client", None)).__name__
    if client == "AsyncAzureOpenAI":  # each customer has an address of their own
        return bool(re.fullmatch(_AZURE_HOSTS, _split(provider._client.base_url)[0]))
    if addresses := [_split(a) for a in fields(provider, _ADDRESS_FIELDS) if not callable(a)]:
        if not isinstance(provider, llm.LLM):
            return all(re.fullmatch(_HOSTED, host) for host, _ in addresses)
        hosts = _OPENAI_HOSTS if module.startswith("livekit.plugins.openai.") else _HOSTED
        return all(
            re.fullmatch(hosts, host) and re.fullmatch(_API_ROOT, path) for host, path in addresses
        )
    return client == "Mistral" or bool(re.match(_FIXED_ADDRESS, module))


def _has_effects(provider: llm.LLM[Any], tools: Sequence[object], extra_kwargs: object) -> bool:
    if any(map(_runs_at_provider, tools)) or not is_official(module := type(provider).__module__):
        return True
    opts = getattr(provider, "_opts", None)
    if ".responses." in module and getattr(opts, "store", None) is not False:
        return True  # each response continues the last, which the provider has kept
    if getattr(opts, "api_mode", None) == "conversations":
        return True
    options = [*filter(None, [opts, extra_kwargs])]
    options += fields(opts, ["extra_kwargs"])
    options += [body for option in options for body in fields(option, ["extra_body"])]
    found = [value for option in options for value in fields(option, _OPTIONS_WITH_EFFECTS)]
    return bool(found or _MODELS_WITH_TOOLS.search(provider.model))


def _runs_at_provider(tool: object) -> bool:
    if isinstance(tool, llm.Toolset):
        return any(map(_runs_at_provider, tool.tools))
    return isinstance(tool, llm.ProviderTool)


def fields(owner: object, paths: Sequence[str]) -> Iterator[Any]:
    """The values that are set, at these dotted paths of attributes or keys."""
    for path in paths:
        value: Any = owner
        for name in path.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
            if value is None:
                break
        if value or value == {}:  # empty options turn a tool on, with its defaults
            yield value


def _split(address: object) -> tuple[str, str]:
    """Its host and path."""
    try:
        parts = urlsplit(text if "//" in (text := str(address)) else f"//{text}")
        return parts.hostname or "", parts.path
    except ValueError:
        return "", ""
