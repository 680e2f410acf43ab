"""What a session owns and is waiting for, and the moments to which fixes subscribe."""
