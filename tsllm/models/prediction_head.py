"""A prediction head: a few layers that draft the token after the next, from the model's own hidden state."""

from dataclasses import dataclass

from tsllm.models.blocks import HyperConnection, Layer, Matrix, Norm, Vector
from tsllm.models.layered import Layered


@dataclass(frozen=True)
class Clusters:
    """Only the tokens of a few clusters get logits. The LM head has one matrix for each cluster."""

    centroids: Matrix  # scores the clusters
    top_k: int
    order: Vector  # the vocabulary, cluster by cluster; the checkpoint's LM head is not in this order


@dataclass(frozen=True)
class PredictionHead(Layered):
    """y = final_norm(layers(projection([embedding_norm(embedding[next token]), hidden_norm(hidden state)])))

    The embedding is the model's, and so is the hidden state, after the model's final norm. The LM head of the
    description turns y into logits. To draft a further token, y takes the hidden state's place.
    """

    projection: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None
    back_projection: Matrix | None = None  # from y to a hidden state, in a head that is narrower than its model
    clusters: Clusters | None = None
    # For a model with hyper-connections, whose hidden state is its unmixed streams, as is the head's own. Each stream
    # starts as projection(the normed embedding) + stream_projection(that stream of the normed hidden state).
    stream_projection: Matrix | None = None
    stream_mixer: HyperConnection | None = None

    @property
    def has_cache(self) -> bool:
        """It caches keys and values for every token, as multi-token prediction does. Otherwise it reads the model's."""
        return bool(self.latent_attentions) or any(block.key for block in self.attentions)
