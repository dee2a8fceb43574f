"""The workloads of `gputop bench`.

All check their results, and use random data, since zeros draw less power and so run faster.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from gputop.pytorch.bench.timing import WARM_SHARE, Device

MIB, GIB = 2**20, 2**30
SIDE, SMALL_SIDE, CPU_SIDE = 8192, 4096, 1024
FREE_BYTES_FOR_FULL_SIDE = 6 * GIB  # the large product and its checks take under 2 GiB
LONGEST_PRODUCT_S = 1  # a precision that is only emulated gets smaller matrices
CHECKED_LINES = 64  # rows and columns compared with the host; their crossings sample every 128 × 128 tile
COPY_BYTES, CPU_COPY_BYTES, TRANSFER_BYTES = GIB, 256 * MIB, 256 * MIB  # the largest L2 cache is an eighth of a GiB
BERT_LAYERS, BERT_WIDTH, BERT_HEADS, BERT_VOCABULARY, SEQUENCE = 12, 768, 12, 30522, 128


class Precision(NamedTuple):
    """A number format in which matrix products are benchmarked."""

    dtype: str
    capability: tuple[int, int]  # the first compute capability that supports it in hardware
    on_cpu: bool
    tolerance: float  # as a share of a typical element: well above rounding error, and far below a wrong exponent


PRECISIONS = {
    "fp32": Precision("float32", (0, 0), True, 0.01),
    "tf32": Precision("float32", (8, 0), False, 0.03),
    "fp16": Precision("float16", (7, 0), True, 0.03),
    "bf16": Precision("bfloat16", (8, 0), True, 0.1),
    "fp8": Precision("float8_e4m3fn", (8, 9), False, 0.25),
}


class UnsupportedError(Exception):
    """The device or this torch cannot run the workload."""


class WrongResultError(Exception):
    """The device computed a wrong result."""


class Measurement(NamedTuple):
    """The measurements of one workload."""

    values: list[float]  # one for each round, in the test's unit
    size: str  # the problem size, as shown to the user


class Product:
    """A product A × Bᵀ of random square matrices, as in a linear layer. fp8 allows no other layout."""

    def __init__(self, device: Device, precision: str, side: int) -> None:
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        dtype, self._tolerance = getattr(torch, PRECISIONS[precision].dtype), PRECISIONS[precision].tolerance
        a, b = (torch.randn(side, side, device=device.kind).to(dtype) for _ in range(2))
        self.side, self._a, self._b, self._first_result = side, a, b, None
        if precision == "fp8":
            one = torch.ones((), device=device.kind)
            self._multiply = partial(torch._scaled_mm, a, b.t(), scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        else:
            self._multiply = partial(torch.mm, a, b.t(), out=torch.empty_like(a))

    def __call__(self) -> None:
        """Multiply the matrices, and keep the result for `check`."""
        result = self._multiply()
        self.result = result[0] if isinstance(result, tuple) else result  # up to torch 2.4, fp8 returns (result, amax)

    def check(self) -> None:
        """Raise WrongResultError if the latest result is wrong.

        The first result is compared with the host's in fp64, on a grid of elements. Each later one is compared with the
        first, in full.
        """
        if self._first_result is None:
            self._first_result = self.result.clone()
            grid = slice(None, None, max(self.side // CHECKED_LINES, 1))
            a, b = (matrix.float()[grid].cpu().double() for matrix in (self._a, self._b))
            errors, reference = self.result[grid, grid].cpu().double() - a @ b.t(), "the same product on the host"
        else:
            errors, reference = self.result - self._first_result, "the same product a moment before"
        typical_element = self.side**0.5  # the standard deviation of a sum of `side` products of standard normals
        error = errors.abs().max().item() / typical_element
        if not error <= self._tolerance:  # written so that NaN fails too
            raise WrongResultError(f"it differs from {reference} by {error:.2g} times a typical element")


def _choose_matrix_size(device: Device, precision: str) -> int:
    """Return the side of the square matrices to multiply: the largest that fits in memory and is not too slow.

    The time is predicted from a small trial, as it grows with the cube of the side.
    """
    side = CPU_SIDE
    if device.is_gpu:
        side = SIDE if device.free_bytes() >= FREE_BYTES_FOR_FULL_SIDE else SMALL_SIDE
    trial = Product(device, precision, side // 4)
    trial_s = min(device.seconds_each(trial) for _ in range(3))
    while side > trial.side and trial_s * (side / trial.side) ** 3 > LONGEST_PRODUCT_S:
        side //= 2
    return side


def matmul(precision: str, device: Device, seconds: float, warm_share: float = WARM_SHARE) -> Measurement:
    """Measure the TFLOPS of a large matrix product in this precision."""
    requirements = PRECISIONS[precision]
    if device.is_gpu and device.capability < requirements.capability:
        raise UnsupportedError("needs compute capability {}.{}".format(*requirements.capability))
    if not (device.is_gpu or requirements.on_cpu):
        raise UnsupportedError("needs a GPU")
    if precision == "fp8" and not hasattr(torch, "_scaled_mm"):
        raise UnsupportedError("needs a newer torch")
    side = _choose_matrix_size(device, precision)
    product = Product(device, precision, side)
    times = device.rounds(product, seconds, warm_share, between=product.check)
    return Measurement([2 * side**3 / 1e12 / call_s for call_s in times], f"{precision}, {side} x {side}")


def sustained(device: Device, seconds: float) -> Measurement:
    """Measure TFLOPS in the precision that training would use, with no warm-up, so that a slowdown shows."""
    precision = next(name for name in ("bf16", "fp16", "fp32") if device.capability >= PRECISIONS[name].capability)
    return matmul(precision, device, seconds, warm_share=0)


def _random_tensor(size_bytes: int, kind: str) -> Any:
    """Return a tensor of random integers of this many bytes, on a device of this kind."""
    return torch.empty(size_bytes // 4, dtype=torch.int32, device=kind).random_()


def _time_copies(device: Device, seconds: float, source: Any, target: Any, passes: int) -> Measurement:
    """Measure the GB/s of copying `source` to `target`, counting each byte `passes` times, and check the copy."""
    times = device.rounds(partial(target.copy_, source, non_blocking=True), seconds)
    if not torch.equal(source.to(device.kind), target.to(device.kind)):
        raise WrongResultError("the copy differs from its source")
    size_bytes = 4 * source.numel()
    return Measurement([passes * size_bytes / 1e9 / call_s for call_s in times], f"{size_bytes // MIB} MiB")


def memory(device: Device, seconds: float) -> Measurement:
    """Measure the bandwidth of the device's memory in GB/s. Each byte counts twice, as it is read and written."""
    size_bytes = COPY_BYTES if device.is_gpu else CPU_COPY_BYTES
    if 3 * size_bytes > device.free_bytes():  # the source, the target and room to compare them
        size_bytes //= 4
    source = _random_tensor(size_bytes, device.kind)
    return _time_copies(device, seconds, source, torch.empty_like(source), passes=2)


def transfer(to_device: bool, device: Device, seconds: float) -> Measurement:
    """Measure the GB/s of copies from pinned host memory to the GPU, or the other way."""
    if not device.is_gpu:
        raise UnsupportedError("needs a GPU")
    on_device = _random_tensor(TRANSFER_BYTES, device.kind)
    on_host = torch.empty(on_device.shape, dtype=on_device.dtype, pin_memory=True).copy_(on_device)
    source, target = (on_host, on_device) if to_device else (on_device, on_host)
    return _time_copies(device, seconds, source, target.zero_(), passes=1)


def encoder(batch: int, device: Device, seconds: float) -> Measurement:
    """Measure the milliseconds per forward pass of a BERT-base encoder, waiting for each as a request would."""
    precision = "fp16" if device.capability >= PRECISIONS["fp16"].capability else "fp32"
    torch.backends.cuda.matmul.allow_tf32 = False
    placement = {"device": device.kind, "dtype": getattr(torch, PRECISIONS[precision].dtype)}
    layer = torch.nn.TransformerEncoderLayer(
        BERT_WIDTH, BERT_HEADS, 4 * BERT_WIDTH, activation="gelu", batch_first=True, **placement
    )
    model = torch.nn.Sequential(
        torch.nn.Embedding(BERT_VOCABULARY, BERT_WIDTH, **placement),
        torch.nn.LayerNorm(BERT_WIDTH, **placement),
        torch.nn.TransformerEncoder(layer, BERT_LAYERS, enable_nested_tensor=False),
    ).eval()
    tokens, latest_output = torch.randint(BERT_VOCABULARY, (batch, SEQUENCE), device=device.kind), {}

    def run_once() -> None:
        latest_output["states"] = model(tokens)
        device.wait()

    with torch.inference_mode():
        times = device.rounds(run_once, seconds)
        if not latest_output["states"].isfinite().all():
            raise WrongResultError("its output is not finite")
    return Measurement([1000 * call_s for call_s in times], f"{precision}, {batch} x {SEQUENCE} tokens")


WORKLOADS: dict[str, Callable[[Device, float], Measurement]] = {
    **{f"matmul-{precision}": partial(matmul, precision) for precision in PRECISIONS},
    "memory": memory,
    "transfer-in": partial(transfer, True),
    "transfer-out": partial(transfer, False),
    "encoder-1": partial(encoder, 1),
    "encoder-8": partial(encoder, 8),
    "sustained": sustained,
}
