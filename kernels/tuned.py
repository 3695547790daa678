import functools


@functools.cache
def of(device):
    return {}
