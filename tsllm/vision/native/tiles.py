"""An image's tiles as rows of patches, with each patch's place and position embedding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tsllm.errors import ModelError
from tsllm.models.towers.description import PositionTable, TowerDescription


@dataclass(frozen=True)
class Tile:
    """Patches that see each other. A token's patches are consecutive, and tokens go row by row."""

    pixels: np.ndarray  # [patches, channels * frames * patch_size^2]
    height: int  # in patches
    width: int

    def places(self, merge: int) -> np.ndarray:
        """[patches, 2]: each one's row and column."""
        grid = np.indices((self.height, self.width)).reshape(2, self.height // merge, merge, self.width // merge, merge)
        return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def tile_grid(tower: TowerDescription, inputs: Mapping[str, Any]) -> tuple[int, int, int]:
    """How many tiles the image has, and their height and width in patches."""
    if "image_grid_thw" in inputs:
        count, height, width = map(int, inputs["image_grid_thw"][0])
        return count, height, width
    *tiles, _, height, width = inputs["pixel_values"].shape
    return int(np.prod(tiles)), height // tower.patch_size, width // tower.patch_size


def tiles_of(tower: TowerDescription, inputs: Mapping[str, Any]) -> Iterator[Tile]:
    """Qwen's processors cut an image into patches themselves, and the others give [..., channels, height, width]."""
    (count, height, width), pixels = tile_grid(tower, inputs), np.asarray(inputs["pixel_values"], np.float32)
    merge, size, values = tower.merge, tower.patch_size, tower.patch_embedding.layout.inputs
    is_cut, table = "image_grid_thw" in inputs, tower.positions
    is_sized = not table or table.resizing != "none" or height == width == table.side
    is_whole = pixels.shape == (count * height * width, values) if is_cut else pixels.shape[-3] * size**2 == values
    if not (is_sized and is_whole and height and width) or height % merge or width % merge:
        raise ModelError(
            f"The image processor makes pixel values of shape {list(pixels.shape)}, which the vision tower does not "
            "take. Check mm_processor_kwargs."
        )
    for tile in pixels.reshape(count, -1, values) if is_cut else pixels.reshape(count, *pixels.shape[-3:]):
        if is_cut:
            yield Tile(tile, height, width)
            continue
        cut = tile[:, : height * size, : width * size].reshape(
            -1, height // merge, merge, size, width // merge, merge, size
        )
        yield Tile(cut.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, values), height, width)


def windows_of(places: np.ndarray, side: int) -> tuple[np.ndarray, list[int]]:
    """An order of the patches that keeps each square of `side` patches together, and the size of each square."""
    rows, columns = (places // side).T
    numbers = rows * (columns.max() + 1) + columns
    return np.argsort(numbers, kind="stable"), np.bincount(numbers).tolist()


def position_embeddings(positions: PositionTable, table: np.ndarray, tile: Tile, places: np.ndarray) -> np.ndarray:
    """For the patches at these places. `table` has the rows of the grid, without a class token's."""
    side, sizes = positions.side, np.array([tile.height, tile.width], np.float32)
    if positions.resizing == "bilinear":  # with the corners aligned
        exact = places.astype(np.float32) * (side - 1) / np.maximum(sizes - 1, 1)
        low = exact.astype(np.int64)
        ends = (low, np.float32(1) - exact % 1), (np.minimum(low + 1, side - 1), exact % 1)
        corners = (
            table[row[:, 0] * side + column[:, 1]] * (down[:, :1] * across[:, 1:])
            for row, down in ends
            for column, across in ends
        )
        return np.asarray(sum(corners))
    if (tile.height, tile.width) != (side, side):  # in float32, whose rounding decides ties in transformers
        bounds = (np.arange(1, side) / side).astype(np.float32)
        places = np.searchsorted(bounds, places.astype(np.float32) * (1 / sizes), "right")
    return np.asarray(table[places[:, 0] * side + places[:, 1]])
