"""Recognises a peer's file by its top-level keys, and converts it."""

from pathlib import Path
from typing import Any

from rollwise.config.importers import nemo_rl, torchforge
from rollwise.config.importers.conversion import Conversion
from rollwise.config.importers.peer_file import PeerFile
from rollwise.config.layers import Layer
from rollwise.errors import InputError

_PEERS = (
    ("NeMo-RL", {"defaults", "grpo", "loss_fn", "checkpointing"}, nemo_rl.convert),
    ("torchforge", {"off_by_n", "replay_buffer", "max_res_tokens"}, torchforge.convert),
)


def import_file(path: Path, tree: dict[str, Any], chosen: Layer) -> Conversion | None:
    """None if the file is no peer's. `chosen` holds the user's overrides."""
    if "actor_rollout_ref" in tree:
        raise InputError("verl's settings cannot be imported, though its data and rewards can. See docs/from-verl.md.")
    for peer, marks, convert in _PEERS:
        if marks & tree.keys():
            conversion = Conversion(peer, PeerFile(path, tree), chosen)
            convert(conversion)
            return conversion
    return None
