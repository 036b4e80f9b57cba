"""Compares today's JSON with a release's."""


def includes(now, then):
    """Later versions may add keys."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then
