"""What has gone wrong in one call so far."""


class Record:
    def __init__(self) -> None:
        self.in_outage = False
        """The caller has waited too long, not for a tool, and has had no answer since."""
