"""Whether a channel may be released: the facts that are read from disk, and a pure function of them."""
