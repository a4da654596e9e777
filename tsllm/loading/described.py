"""Loads a described model for the native runner, or for its plain twin."""

from dataclasses import replace

from tsllm.host import available_memory
from tsllm.loading.components import Components, StepLimits, kv_format_for
from tsllm.loading.memory import log_plan, plan_memory
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights
from tsllm.native.runtime import Runtime
from tsllm.runners.base import Runner
from tsllm.runners.cpu.footprint import footprint
from tsllm.runners.cpu.runner import CpuRunner
from tsllm.sampling.native_sampler import NativeSampler
from tsllm.settings import Settings


def load_described(weights: DescribedWeights, settings: Settings) -> Components:
    plain, description = settings.runner == "reference", weights.description
    kv_format = "float32" if plain else kv_format_for(settings, weights)
    runtime = Runtime.checked(settings.instruction_set, settings.num_threads, weights.formats, kv_format)
    limits = StepLimits.of(settings, runtime.threads, has_experts=description.has_experts)
    size = footprint(weights, kv_format, limits.on_threads(runtime.threads))
    if plain:
        layouts = [matrix.layout for matrix in description.parts(Matrix)]
        size = replace(size, weight_bytes=sum(4 * each.count * each.outputs * each.inputs for each in layouts))
    plan = plan_memory(size, settings, available_memory())
    log_plan(plan, settings)

    runner: Runner
    if plain:
        from tsllm.runners.reference.runner import ReferenceRunner  # torch takes seconds to import

        runner, how = ReferenceRunner(weights, runtime), "plain torch"
    else:
        runner = CpuRunner(
            weights,
            runtime,
            kv_format=kv_format,
            caches=plan.caches,
            max_tokens=limits.tokens,
            max_logits=limits.logits,
        )
        how = f"{runtime.instruction_set} kernels, {runtime.threads} threads"
    detail = f"{how}, {weights.layer_format} weights, {kv_format} KV cache"
    name = "reference" if plain else "native"
    return Components(name, detail, runner, NativeSampler(runtime), plan, limits, window=description.window)
