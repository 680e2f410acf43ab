"""A fallback adapter over three scripted realtime models. Needs livekit-agents 1.6.5."""

from livekit.agents import llm
from livekit.plugins import faults as fakes


def context(*texts):
    chat_ctx = llm.ChatContext.empty()
    for text in texts:
        chat_ctx.add_message(role="user", content=text)
    return chat_ctx


def texts(session):
    return [item.text_content for item in session.chat_ctx.items if item.type == "message"]


def three_models(faults, **options):
    models = [fakes.RealtimeModel(faults, name=name) for name in "abc"]
    return llm.RealtimeModelFallbackAdapter(models, **options), *models
