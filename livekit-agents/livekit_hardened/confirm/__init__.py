"""Tests that confirm each fix on the installed release: `pytest --pyargs livekit_hardened`.

Each fix has a file, `test_<fix>.py`. Nothing here is public, and the fixes import none of it.
"""
