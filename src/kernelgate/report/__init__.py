"""A verdict as a table, Markdown and HTML."""
