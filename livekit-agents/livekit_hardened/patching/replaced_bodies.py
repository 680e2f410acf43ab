"""The upstream functions whose work a fix does itself, with each body that we have read.

A digest maps to the first release that has it. See docs/maintaining.md before adding one.
"""

REVIEWED: dict[str, dict[str, str]] = {
    "EventEmitter.emit": {"2f3316bf89": "1.1.12", "c492e85010": "1.1.20"},
    "FallbackLLMStream._run": {
        "1fb9b1c43e": "1.6.4",
        "cbb057ddf6": "1.8.2",
        "000dff00d8": "1.8.5",
        "2f50bb030a": "1.8.7",
    },
    "FallbackChunkedStream._run": {
        "bfe4b86fe4": "1.6.4",
        "7ca3a49dcb": "1.8.2",
        "5883fc7d77": "1.8.3",
        "27d4b32bc5": "1.9.0",
    },
    "FallbackSynthesizeStream._run": {
        "7b79d3c5f3": "1.6.4",
        "7abaec182c": "1.6.9",
        "70b10e03da": "1.8.2",
        "b07c623e02": "1.8.3",
        "1260c8b5c6": "1.8.9",
        "0b9af81160": "1.9.0",
    },
    "FallbackAdapter._recognize_impl": {"139cc770ef": "1.6.4", "20fd3b1528": "1.6.10"},
    "FallbackChunkedStream._try_recovery": {
        "ca2c93ded7": "1.6.4",
        "026f729a5c": "1.6.9",
        "8edb7f8087": "1.9.0",
    },
    "FallbackSynthesizeStream._try_recovery": {
        "b0b53b9f4b": "1.6.4",
        "264cb1fe3e": "1.6.9",
        "127aa963b7": "1.9.0",
    },
    "FallbackRecognizeStream._run": {
        "dc196a04b9": "1.6.4",
        "f25d38a5f7": "1.6.5",
        "869297b2fa": "1.6.10",
        "6449261c0a": "1.8.10",
        "94f69dfe23": "1.9.0",
    },
    "FallbackRecognizeStream._try_recovery": {"cc7c5e52fb": "1.6.4"},
    "FallbackAdapter._try_recovery": {"e918ddf15b": "1.6.4"},
    "FallbackLLMStream._try_recovery": {"758c187c96": "1.6.4", "083fb9942c": "1.8.9"},
    "StreamAdapter.recognize": {"42c9321384": "1.6.4", "193b2a5833": "1.8.4"},
    "livekit.agents.job._shutdown_telemetry": {"0b3559bf1c": "1.6.4"},
}
