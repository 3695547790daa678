"""Tells failures that a user can act on from faults of this program, which keep their traceback."""

import re

SHORTAGE = re.compile(
    "out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|can't start new thread"
    "|could not create a primitive(?! descriptor)",  # oneDNN's words
    re.IGNORECASE,
)


def is_shortage(error: BaseException) -> bool:
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and SHORTAGE.search(str(error)) is not None)


def explained(error: BaseException) -> str | None:
    if is_shortage(error):
        cause = str(error).partition("\n")[0]
        return cause if "not enough memory" in cause else "there is not enough memory" + f" ({cause})" * bool(cause)
    return str(error) if isinstance(error, OSError | ValueError | FloatingPointError) else None
