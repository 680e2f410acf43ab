"""The only code that touches upstream's internals. Each fix offers `plan(patch)`."""
