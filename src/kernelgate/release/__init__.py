"""Evidence, the verdict, tags and release folders."""
