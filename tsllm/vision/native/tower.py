"""A described vision tower on the C++ core, with threads of its own so that text goes on beside it."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tsllm.checkpoints.folder import Checkpoint
from tsllm.checkpoints.quantization import Weight
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.blocks import Matrix, Vector
from tsllm.models.towers.description import TowerDescription
from tsllm.models.towers.registry import describe_tower
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.settings import Settings
from tsllm.vision.native import layers
from tsllm.vision.native.formats import choose_formats
from tsllm.vision.native.layers import Layers, row_chunks
from tsllm.vision.native.projection import multiply, project
from tsllm.vision.native.tiles import Tile, position_embeddings, tile_grid, tiles_of, windows_of
from tsllm.vision.native.weights import LoadedWeights, check_tensors, own_names, running_weight
from tsllm.vision.tower import Reserve, Tower, tower_tensors
from tsllm.work.cancellation import check_cancelled

logger = logging.getLogger(__name__)


class NativeTower(Tower):
    """Making one raises UnsuitedError for a tower that is not described, or whose tensors are not the description's."""

    def __init__(
        self, checkpoint: Checkpoint, reserved: Reserve, decoder: DescribedWeights, settings: Settings
    ) -> None:
        config, tensors = checkpoint.config, own_names(tower_tensors(checkpoint))
        self.description: TowerDescription = describe_tower(config, decoder.description.hidden)
        try:
            check_tensors(self.description, tensors)
        except ModelError as error:
            raise UnsuitedError(str(error).rstrip(".")) from None
        token_id = config.get("image_token_id", config.get("image_token_index"))
        if type(token_id) is not int:
            raise UnsuitedError("config.json has no image_token_id")
        self.reserved, self.token_id, self.merge = reserved, token_id, self.description.merge
        self.weights = [Weight(name, tensor) for name, tensor in tensors.items()]
        self._instruction_set = settings.instruction_set
        self.dtype, self._kv_format = choose_formats(settings, may_round=decoder.is_rounded)

    @property
    def weight_bytes(self) -> int:
        matrices = sum(kind.nbytes for weight in self._running_weights() for kind in weight.types.values())
        return matrices + 4 * sum(vector.size for vector in self.description.parts(Vector))

    def _running_weights(self) -> list[Weight]:
        tensors = {weight.name: weight.tensor for weight in self.weights}
        return [running_weight(each, tensors[each.weight.name], self.dtype) for each in self.description.parts(Matrix)]

    def load_on_cpu(self, threads: int, *, may_round: bool) -> None:
        formats = {weight.format for weight in self._running_weights()}
        self.runtime = Runtime.checked(self._instruction_set, threads, formats, self._kv_format)
        tensors = {weight.name: weight.tensor for weight in self.weights}
        self._loaded = LoadedWeights(self.description, tensors, self.dtype, self.runtime)
        logger.info("The vision tower is native, in %s", self.dtype)

    def limit_threads(self, count: int) -> None:
        self.runtime.limit_threads(count)

    def host_bytes(self, inputs: Mapping[str, Any]) -> int:
        """The pixels, one tile's states with their keys and values, the result, and the work on a step's rows."""
        tower, (count, height, width) = self.description, tile_grid(self.description, inputs)
        rows, step = height * width + 1, min(height * width + 1, layers.STEP_ROWS)
        pixels = math.prod(inputs["pixel_values"].shape) * (count + 1) // count
        states = rows * (tower.hidden * sum(len(each.depths) for each in tower.projectors[:1]) + 32)
        result = (count + 1) * rows // tower.merge**2 * len(tower.projectors) * tower.outputs
        widest = max(max(each.layout.inputs, each.outputs) for each in tower.projectors[0].matrices) // tower.merge**2
        outside = 6 * step * max(widest, tower.hidden, tower.patch_embedding.layout.inputs)
        inside = layers.working_bytes(tower, rows, self._kv_format, self.runtime.threads)
        return 4 * (pixels + states + result + outside) + inside

    def embed(self, inputs: Mapping[str, Any]) -> np.ndarray:
        encoder, results = None, []
        for tile in tiles_of(self.description, inputs):
            encoder = encoder or _TileEncoder(self.description, self._loaded, self.runtime, self._kv_format, tile)
            results.append(encoder.encode(tile))
        return results[0] if len(results) == 1 else np.concatenate(results)


class _TileEncoder:
    """Encodes tiles that have the shape of this one. It holds their patches in the order of their windows."""

    def __init__(
        self, tower: TowerDescription, weights: LoadedWeights, runtime: Runtime, kv_format: str, tile: Tile
    ) -> None:
        self._tower, self._weights, places = tower, weights, tile.places(tower.merge)
        self._order: np.ndarray = np.arange(len(places))
        windows: list[int] = []
        if tower.window:
            self._order, windows = windows_of(places, tower.window * tower.merge)
        self._places, self._lead = places[self._order], int(bool(tower.class_embedding))
        self._layers = Layers(
            tower, weights, runtime, kv_format, np.pad(self._places, ((self._lead, 0), (0, 0))), windows
        )

    def encode(self, tile: Tile) -> np.ndarray:
        tower, states = self._tower, self._embedded(tile)
        projected, patches = states[int(tower.skips_first) :], tower.merge**2
        result = np.empty((len(projected) // patches, len(tower.projectors), tower.outputs), np.float32)
        tokens = self._order[::patches] // patches if tower.window else np.arange(len(result))
        kept = {}  # for a projector that takes several layers' states
        for depth in range(len(tower.layers) + 1):
            if depth:
                self._layers.run_layer(depth - 1, states)
            for part, projector in enumerate(tower.projectors):
                if depth in projector.depths:
                    kept[depth] = projected if depth == max(projector.depths) else projected.copy()
                if depth != max(projector.depths):
                    continue
                for chunk in row_chunks(len(result), max(1, layers.STEP_ROWS // patches)):
                    check_cancelled()
                    rows = np.hstack(
                        [kept[each][chunk.start * patches : chunk.stop * patches] for each in projector.depths]
                    )
                    result[tokens[chunk], part] = project(self._weights, projector, rows, patches)
        return result

    def _embedded(self, tile: Tile) -> np.ndarray:
        tower, vectors, lead = self._tower, self._weights.vectors, self._lead
        states = np.empty((lead + len(tile.pixels), tower.hidden), np.float32)
        table = vectors[tower.positions.table].reshape(-1, tower.hidden) if tower.positions else states[:0]
        if tower.class_embedding:
            states[0] = vectors[tower.class_embedding] + table[0]
        for rows in row_chunks(len(tile.pixels), layers.STEP_ROWS):
            check_cancelled()
            states[lead:][rows] = multiply(self._weights, tower.patch_embedding, tile.pixels[self._order[rows]])
            if tower.positions:
                states[lead:][rows] += position_embeddings(tower.positions, table[lead:], tile, self._places[rows])
        self._layers.normalize_embeddings(states)
        return states
