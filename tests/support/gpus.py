"""A GPU for the GPU tests: the real one, or the CPU standing in, with the kernels in Triton's interpreter."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.jit import KernelInterface

from support import interpreter
from tsllm.checkpoints.folder import Checkpoint
from tsllm.models.weights import DescribedWeights
from tsllm.platform.devices import Gpu
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.inputs import Bounds
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.runners.reference.runner import ReferenceRunner

HAS_GPU = torch.cuda.is_available()
STAND_IN = Gpu(0, "stand-in", 16 << 30, 16 << 30, False, 1, "float8_e4m3fn")
# A GPU would have to finish its work before the host could go on.
_READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "repeat_interleave")
_NO_WORK = ("empty", "new_empty", "_unsafe_view", "lift_fresh")

if not HAS_GPU:
    interpreter.hasten()
    interpreter.add_narrow_floats()


class Trace(TorchDispatchMode):
    """Every torch operation and Triton launch, as a graph would hold them: the same tensors, sizes and numbers."""

    def __init__(self, *, runs_kernels=True):
        super().__init__()
        self.calls, self._runs_kernels = [], runs_kernels  # each a name, what repeats it, and its arguments

    def __enter__(self):
        self._launcher = launcher = KernelInterface.__getitem__

        def launch(kernel, grid, *args, **options):
            call = functools.partial(launcher(kernel, grid), *args, **options)
            self.calls.append((kernel.fn.__name__, call, (grid, *args, *options.values())))
            with _disable_current_modes():
                return call() if self._runs_kernels else None

        KernelInterface.__getitem__ = lambda kernel, grid: functools.partial(launch, kernel, grid)
        return super().__enter__()

    def __exit__(self, *error):
        KernelInterface.__getitem__ = self._launcher
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.__name__.partition(".")[0], kwargs or {}
        assert not name.lstrip("_").startswith(tuple(each.lstrip("_") for each in _READS)), f"{name} reads the GPU"
        result = operation(*args, **kwargs)

        def repeat():
            again = operation(*args, **kwargs)
            if operation.namespace == "c10d":
                torch.distributed.Work.unbox(again[-1]).wait()
            elif not operation._schema.is_mutable:
                for old, new in zip(
                    *(each if isinstance(each, tuple) else [each] for each in (result, again)), strict=True
                ):
                    old.copy_(new)

        # In inference mode, such operations as reshape arrive whole, and count as views even when they copy.
        is_view = operation.is_view and (not torch.is_tensor(result) or torch._C._is_alias_of(result, args[0]))
        if not (is_view or name.startswith(_NO_WORK)):
            self.calls.append((name, repeat, (*args, *kwargs.values())))
        return result

    @property
    def names(self):
        return [name for name, _, _ in self.calls]

    @property
    def outline(self):
        """All that is fixed in a graph, but for addresses."""

        def fixed(value):
            if isinstance(value, list | tuple):
                return [fixed(each) for each in value]
            return (value.shape, value.stride(), value.dtype) if torch.is_tensor(value) else value

        return [(name, fixed(arguments)) for name, _, arguments in self.calls]

    @torch.inference_mode()
    def replay(self):
        for _, call, _ in self.calls:
            call()


class StandInGpu(GpuDevice):
    """What was never written is NaN, or a wild index, so that reading it shows."""

    @classmethod
    def open(cls, index, dtype, fp8):
        return cls(torch.device("cpu"), getattr(torch, dtype), "interpreter", 2, 227 << 10, fp8 and getattr(torch, fp8))

    def empty(self, *shape, dtype=None):
        with _disable_current_modes():
            dtype = dtype or self.dtype
            return torch.full(shape, torch.nan if dtype.is_floating_point else 1 << 30, dtype=dtype)

    def activate(self):
        pass

    def limit_memory(self, fraction):
        pass

    def peak_bytes(self, work):
        work()
        return 0

    def check_never_waits(self, work):
        with Trace():
            work()

    def new_graph_pool(self):
        pass

    def record(self, work):
        with Trace(runs_kernels=False) as trace:
            work()
        return trace.replay


def open_gpu(dtype="float32"):
    if HAS_GPU:
        fp8 = "float8_e4m3fnuz" if torch.version.hip else "float8_e4m3fn"
        return GpuDevice.open(0, dtype, fp8 if torch.cuda.get_device_capability() >= (8, 9) else None)
    return StandInGpu.open(0, dtype, STAND_IN.fp8)


def stand_in(monkeypatch):
    """Have the loader find a GPU, if there is none."""
    from tsllm.loading import loader
    from tsllm.loading.backends import gpu

    if not HAS_GPU:
        monkeypatch.setattr(loader, "find_gpu", lambda *_: STAND_IN)
        monkeypatch.setattr(gpu, "GpuDevice", StandInGpu)


def runner_for(gpu, weights, batch, adapters=(), *, takes_images=False):
    model = GpuModel(Parts(gpu, weights, adapters=adapters), takes_images=takes_images)
    lengths, sizes = [len(sequence.tokens) for sequence in batch.sequences], batch.sizes(model.needs.paged_groups)
    return GpuRunner(model, Bounds(sum(lengths), len(lengths), sum(lengths), max(lengths)), sizes)


def errors_against_reference(runner, reference, steps):
    """Of each row that the spans ask for, against its spread. Each step's shape is recorded, and then replayed."""
    errors = []
    runner.gpu.new_graph_pool()
    for spans in steps:
        shape = runner.packer.pack(spans)[0]
        if shape not in runner.graphs:
            runner.buffers.numbers.zero_()
            if HAS_GPU:  # a graph cannot compile
                runner.launch(shape)
            runner.graphs[shape] = runner.record(shape)
        rows = "logits" if runner.model.has_head else "hidden_states"
        got, expected = (torch.as_tensor(getattr(each.run(spans), rows)).float().cpu() for each in (runner, reference))
        errors.append((got - expected).abs().amax(1) / expected.std(1))
    return torch.cat(errors).nan_to_num(torch.inf)


def compare(gpu, weights, counts, adapters=(), change=lambda sequences: None, **options):
    """The errors of all rows, in steps in which three sequences each add so many tokens."""
    lengths = [sum(own) for own in zip(*counts, strict=True)]
    batch = DummyBatch(lengths, weights.vocab_size, adapters=len(adapters), has_states=True)
    change(batch.sequences)
    steps = ([span._replace(num_logits=len(span.tokens)) for span in spans] for spans in batch.steps(counts))
    runner = runner_for(gpu, weights, batch, adapters, **options)
    return errors_against_reference(runner, ReferenceRunner(weights, adapters=adapters), steps)


def weights_of(folder, **options):
    return DescribedWeights(Checkpoint(folder), None, **options)
