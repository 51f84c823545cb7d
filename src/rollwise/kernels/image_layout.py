"""Where the images are among the tokens of a forward pass."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollwise.episodes import TokenIds
from rollwise.images import ImageToken


@dataclass(frozen=True)
class ImageLayout:
    tokens: dict[int, ImageToken]  # by their index in the pass
    rope_shifts: NDArray[np.int64]  # [3, tokens of the pass], to add to the positions for multimodal RoPE

    def lookahead(self) -> NDArray[np.int64]:
        """For each token of the pass, how many later tokens belong to the same image."""
        counts = np.zeros(self.rope_shifts.shape[1], np.int64)
        counts[list(self.tokens)] = [token.source.count - 1 - token.index for token in self.tokens.values()]
        return counts


def image_tokens(ids: TokenIds) -> dict[int, ImageToken]:
    """By position."""
    if min(ids) >= 0:
        return {}
    return {position: token for position, token in enumerate(ids) if isinstance(token, ImageToken)}


def rope_shifts(tokens: dict[int, ImageToken], positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """[3, positions], in a sequence with these image tokens.

    Multimodal RoPE gives an image's tokens the time, row and column of their patch, counted from where the image
    starts. The text after it goes on from the image's longer side.
    """
    shifts = np.zeros((3, len(positions)), np.int64)
    for start, token in tokens.items():
        if token.index == 0 and token.source.grid:
            (rows, columns), index = token.source.grid, positions - start
            inside = (index >= 0) & (index < rows * columns)
            shifts += inside * (np.stack([0 * index, index // columns, index % columns]) - index)
            shifts += (index >= rows * columns) * (max(rows, columns) - rows * columns)
    return shifts
