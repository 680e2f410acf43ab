"""Faults that leave a call open, but deaf or mute."""
