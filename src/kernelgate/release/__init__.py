"""Release folders: promoting a verdict to one, and verifying it."""
