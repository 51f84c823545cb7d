"""FSDP2 calls that torch 2.11 lacks. Each uses torch's own where that exists."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def param_groups(state: Any) -> list[Any]:
    """The parameter groups of a unit's FSDP state. Older torch has at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def reduce_unused_params(unit: Any) -> None:
    """Makes a trained weight that got no gradient count as zeros, so that all ranks reduce the same weights."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in param_groups(unit._get_fsdp_state()):
        group.post_backward = partial(_post_backward_with_zeros, group.fsdp_params, group.post_backward)


def _post_backward_with_zeros(params: list[Any], post_backward: Callable[..., None], *arguments: Any) -> None:
    for param in params:
        whole = getattr(param, "_unsharded_param", None)  # absent until the first all-gather
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)
    post_backward(*arguments)


def reset_iter_state(root: Any) -> None:
    """Abandons a forward or backward pass that raised, so that the next one starts with every unit sharded."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    root_state = root._get_fsdp_state()
    root_state._device_handle.synchronize(root_state._device)  # collectives may still be using what is dropped here
    root_state._comm_ctx.lazy_init(root_state._device)
    context = root_state._state_ctx
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    for state in context.all_states:
        state._training_state = TrainingState.IDLE
        for group in param_groups(state):
            group._training_state, group._all_gather_result = TrainingState.IDLE, None
            group.finalize_backward()
            group.reshard()
