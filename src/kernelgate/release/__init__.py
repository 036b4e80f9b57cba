"""The verdict, tags and release folders."""
