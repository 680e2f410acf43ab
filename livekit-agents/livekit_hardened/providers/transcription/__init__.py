"""An STT stream that asks again about speech which has no transcript. See `transcriber.py`."""
