"""Which split of a data set a folder holds, by its name."""

import re
from collections.abc import Iterable
from typing import Literal

Split = Literal["train", "validation", "test"]

FILLERS = "(?:data|sets?|splits?|images?|imgs?|pairs?)*"
SPLITS: dict[Split, str] = {
    "train": f"train(?:ing)?(?:val)?{FILLERS}",
    "test": f"(?:test(?:s|ing)?|eval(?:uation)?|h[eo]ldout|unseen){FILLERS}",
    "validation": f"(?:val(?:id(?:ation|ate)?)?|dev){FILLERS}",
}


def split_named(folder: str) -> Split | None:
    """`LOL_Train`, `testset` and `eval15` name splits. `latest`, `train station` and `train_test_split` do not."""
    if folder.casefold() == "our485":
        return "train"
    text = re.sub("(h[eo]ld)[-_ ]out", r"\1out", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder).casefold())
    words = [word for word in re.findall(r"[^\W\d_]+", text) if not re.fullmatch(FILLERS, word)]
    found = [split for split, pattern in SPLITS.items() if any(re.fullmatch(pattern, word) for word in words)]
    if "train" in found:
        return "train" if len(found) == 1 and re.fullmatch(SPLITS["train"], words[-1]) else None
    return next(iter(found), None)


def split_of(above: Iterable[str], below: Iterable[str]) -> Split | None:
    """By the folders above a picture's side, such as `low`, and below it. `test/low/train` holds pictures of trains."""
    outer, inner = ([None, *filter(None, map(split_named, folders))][-1] for folders in (above, below))
    return outer if outer in ("test", "validation") else inner or outer
