"""A hyper-connection by itself: the stream that it mixes, and the streams after it has added given results to them."""

from collections.abc import Iterator, Sequence

import torch

from tsllm.runners.gpu.checks.judge import ReferenceTensors, judge
from tsllm.runners.gpu.checks.steps import CheckSteps
from tsllm.runners.gpu.hyper_connections import LoadedConnection
from tsllm.runners.gpu.kernels.hyper_connections import inject_streams
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.reference.hyper_connections import injection, mixed_streams


def connection_faults(
    model: GpuModel, loaded: LoadedConnection, branches: int, references: Sequence[ReferenceTensors], steps: CheckSteps
) -> Iterator[str]:
    connection, random, name = loaded.described, torch.Generator().manual_seed(0), "hyper-connection"
    count, hidden = sum(len(span.tokens) for span in steps.whole), model.description.hidden

    def noise(*shape: int) -> torch.Tensor:
        return references[1].rounded(torch.randn(count, *shape, generator=random))

    # Each stream has a size of its own, and some are so small that the norm's eps matters.
    scales = 2.0 ** -((torch.arange(count)[:, None] + 3 * torch.arange(connection.streams)) % 11)
    x = references[1].rounded(noise(connection.streams, hidden) * scales[..., None]).flatten(1)
    outs = [noise(hidden) for _ in range(branches)]
    mixed = (each.rounded(mixed_streams(each, connection, x)) for each in references)
    yield from judge(name, model.gpu, mixed, steps.results(lambda own, step: loaded(own(x), step)[0]))
    if connection.inject:
        total = (each.rounded(x + injection(each, connection, x, torch.stack(outs).sum(0))) for each in references)
        got = steps.results(lambda own, step: inject_streams(own(x), [*map(own, outs)], loaded(own(x), step)[1]))
        yield from judge(name, model.gpu, total, got)
