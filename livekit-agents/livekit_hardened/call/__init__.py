"""What a session owns and what it is waiting for. Only these classes' own methods change it."""
