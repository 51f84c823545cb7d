"""Says which settings give a peer's layout. They are never set unasked, so an imported file runs on one machine."""

from rollwise.config.importers.conversion import Conversion, unquoted
from rollwise.errors import InputError


def written_count(peer: Conversion, key: str, default: int = 1) -> int:
    """The key stays infrastructure, and a value that a launcher fills in is no fault."""
    try:
        value = unquoted(peer.file.value(key, default))
    except InputError:
        return default
    return value if type(value) is int and value > 0 else default


def note_scale(peer: Conversion, learners: int, samplers: int, colocate: bool, uses_vllm: bool) -> None:
    if uses_vllm and "sampling.engine" not in peer.chosen:
        peer.note(
            "rollwise's own engine samples in place of vLLM. For vLLM, start its servers and set sampling.engine=vllm "
            "and sampling.urls."
        )
    if max(learners, samplers) == 1 or "cluster.engine" in peer.chosen:
        return
    shape = f"cluster.engine=ray cluster.learners={learners}"
    if peer.ours("sampling.engine") == "native":
        shape += f" cluster.samplers={samplers}"
        shape += " cluster.colocate=true" if colocate and not peer.ours("run.max_staleness") else ""
    peer.note(f"The file is for several GPUs, and this runs on one device. For its layout, set: {shape}")
