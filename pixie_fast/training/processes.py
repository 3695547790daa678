"""The processes that torchrun started, or this one alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


class Processes(NamedTuple):
    rank: int
    size: int
    device: torch.device

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        for x in model.parameters():  # DDP warns of a channels-last stride even on an axis of length 1
            x.register_hook(lambda grad: grad.flatten().view(grad.shape))
        return nn.parallel.DistributedDataParallel(model)

    @property
    def is_free_to_ask(self) -> bool:
        """Whether `any` waits for no GPU."""
        return self.size == 1 or self.device.type == "cpu"

    def any(self, flag: bool) -> bool:
        """Whether it is set in any process. Every process must ask."""
        if self.size == 1:
            return flag
        dist.all_reduce(count := torch.tensor(int(flag), device=self.device))
        return bool(count)

    def first(self, value: Value) -> Value:
        """The first process's."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Gives every process the first one's values. Only the first needs the run's folder."""
        for x in tensors if self.size > 1 else ():
            sent = x.to(self.device).contiguous()
            dist.broadcast(sent, 0)
            x.copy_(sent)


@contextmanager
def join(device: torch.device) -> Iterator[Processes]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Processes(0, 1, device)
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Processes(dist.get_rank(), dist.get_world_size(), device)
    finally:
        dist.destroy_process_group()
