"""One defect or family each. A fix offers `plan(patch)`, and imports no other fix."""
