"""Expected values are worked out by hand, or measured on real tensors by PyTorch's profiler."""

import itertools
import sys
import textwrap
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from gputop.estimate.memory.peak import Memory  # noqa: E402
from gputop.estimate.memory.recipe import Recipe  # noqa: E402
from gputop.estimate.models.shape import Shape  # noqa: E402
from gputop.pytorch.trace import client, standin  # noqa: E402
from gputop.pytorch.trace.cache import cached_tensors, kept_bytes  # noqa: E402
from gputop.pytorch.trace.spread import memory_per_gpu  # noqa: E402
from gputop.pytorch.trace.traced import ModelSource, TorchMissingError, Traced, UntraceableError  # noqa: E402
from gputop.pytorch.trace.tracing import Tracing  # noqa: E402

MIB = 2**20
WIDE = 1024
MLP = "def build(): return nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 1024, bias=False))"
FP32 = Recipe(precision="fp32", batch=256, optimizer="sgd")  # so that each activation of MLP is 1 MiB, each weight 4


def decoder(layers, **more):
    shape = Shape("small", 0, layers, 128, 4, 2, 32, 256, 512, **more)
    return shape._replace(parameters=layers * (shape.layer_parameters + 2 * 128) + 2 * 512 * 128 + 128)


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))

    def write(code):
        (tmp_path / "net.py").write_text(f"import torch; from torch import nn\n{textwrap.dedent(code)}")
        return f"{tmp_path / 'net.py'}:build"

    return write


def around(body, parts="pass"):
    """A model of one linear layer, whose result is `x`."""
    return f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__(); self.first = nn.Linear(1024, 1024, bias=False); {parts}
            def forward(self, x):
                x = self.first(x); {body}
        def build(): return Net().cuda()
    """


def test_the_traced_peak_is_what_the_allocator_reports_of_a_real_run():
    shape, recipe = decoder(1), Recipe(precision="fp32", batch=4, seq_len=64, attention="eager")
    traceable = standin.build_model(shape)
    model = standin.Transformer(shape)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        for _ in range(2):
            traceable.call(model, recipe).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    traced = Tracing(ModelSource(shape=shape), cuda=False).trace(recipe)
    assert traced.memory.peak_bytes == pytest.approx(measured + 4 * shape.parameters, rel=0.02)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(seq_len=64, optimizer="sgd"),
        Recipe("lora", seq_len=256, optimizer="sgd", checkpointing=True),
        Recipe("infer", seq_len=512),
    ],
    ids=lambda recipe: recipe.mode,
)
def test_a_few_layers_give_the_peaks_of_them_all(recipe):
    tracing = Tracing(
        ModelSource(
            shape=decoder(6 if recipe.mode == "train" else 8, gated=False, rms_norm=False, dropout=True, fused_qkv=True)
        )
    )
    few, whole = tracing.trace(recipe), tracing.trace(recipe, whole=True)
    assert few.what.endswith(("3 of 6 layers", "4 of 8 layers")) and "layers" not in whole.what
    assert {name: sum(peak) for name, peak in few.phases.items()} == {n: sum(p) for n, p in whole.phases.items()}
    assert (few.flops, few.trainable_parameters) == (whole.flops, whole.trainable_parameters)


def test_blocks_that_look_alike_and_shrink_their_input_are_all_traced(written):
    code = """
        def block(): return nn.Sequential(nn.Conv1d(4, 4, 2, stride=2))
        def build(): return nn.Sequential(*(block() for _ in range(9)))
    """
    assert Tracing(ModelSource(function=written(code))).trace(Recipe("infer", seq_len=2**16)).what == "Sequential"


@pytest.mark.parametrize(
    ("changes", "weights", "gradients", "optimizer"),
    [
        ({"optimizer": "adamw"}, 8, 8, 24),  # two moments, and the root of the second
        ({"optimizer": "adamw", "fused_optimizer": True}, 8, 8, 16),
        ({"optimizer": "adamw", "precision": "bf16"}, 4, 4, 12),
        ({"optimizer": "adamw", "precision": "bf16", "mixed": True}, 8, 8, 24),
        ({"optimizer": "sgd-momentum"}, 8, 8, 8),
        ({"optimizer": "adamw8bit"}, 8, 8, 4.0625),
        ({"optimizer": "adafactor"}, 8, 8, 8),  # two temporaries of one weight
        ({"optimizer_in_backward": True}, 8, 0, 0),
        ({"mode": "lora", "lora_rank": 64}, 9, 1, 0),
        ({"mode": "qlora", "lora_rank": 64, "precision": "bf16"}, 2 * 4.5 / 8 + 1, 1, 0),
    ],
)
def test_what_stands_at_the_optimizer_step_in_mib(written, changes, weights, gradients, optimizer):
    memory = Tracing(ModelSource(function=written(MLP))).trace(FP32._replace(**changes)).phases["optimizer"]
    assert [part / MIB for part in memory[:3]] == pytest.approx([weights, gradients, optimizer], abs=0.02)


def test_accumulated_gradients_outlive_a_pass_and_products_are_counted(written):
    tracing = Tracing(ModelSource(function=written(MLP)))
    once, often = tracing.trace(FP32), tracing.trace(FP32._replace(accumulation=4))
    assert (once.phases["forward"].gradients_bytes, often.phases["forward"].gradients_bytes) == (0, 8 * MIB)
    assert once.flops == 5 * 2 * 256 * WIDE**2  # the input needs no gradient


@pytest.mark.parametrize(
    ("body", "changes", "mib"),
    [
        ("return nn.functional.dropout(x, 0.1)", {}, 1 + 1 + 1 + 0.25),  # the input, x, the result and a boolean mask
        # The input and its cast, the cast weight, x and its cast back, and a result in fp32.
        ("return x.softmax(-1)", {"precision": "bf16", "mixed": True}, 1 + 0.5 + 2 + 0.5 + 1 + 1),
        ("x = x.view(1, 1, 2048, 128); return nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1)", {}, 3),
    ],
    ids=["dropout", "autocast", "attention"],
)
def test_operators_keep_what_they_keep_on_cuda(written, body, changes, mib):
    traced = Tracing(ModelSource(function=written(around(body)))).trace(FP32._replace(**changes))
    assert traced.phases["forward"].activations_bytes / MIB == pytest.approx(mib, abs=0.02)


def test_torch_is_as_it_was_after_a_trace(written):
    Tracing(ModelSource(function=written(MLP))).trace(FP32)
    with torch.autocast("cpu"):
        assert torch.ones(2, dtype=torch.bfloat16).softmax(0).dtype == torch.bfloat16


def test_generation_ends_with_a_cache_of_the_grouped_keys_and_values():
    traced = Tracing(ModelSource(shape=decoder(2))).trace(Recipe("infer", batch=3, seq_len=64, new_tokens=192))
    assert traced.phases["decode"].kv_cache_bytes == 2 * 2 * (2 * 32) * 2 * 3 * 256


def test_a_cache_grows_up_to_its_window_and_a_state_not_at_all():
    layer = SimpleNamespace
    per_token = 2 * 8 * 4  # two heads of 8, in fp32
    full, windowed = layer(keys=torch.empty(1, 2, 10, 8)), layer(keys=torch.empty(1, 2, 10, 8), sliding_window=16)
    cache = layer(layers=[full, windowed, layer(recurrent_states={0: torch.empty(1, 2, 8, 8)})])
    assert kept_bytes(list(cached_tensors(cache)), 10, 90) == per_token * (100 + 16 + 8)


@pytest.mark.parametrize(
    ("precision", "linear_bytes", "expert_bytes"), [("nf4", 0.5625, 2), ("int8", 1, 2), ("fp8", 1, 1)]
)
def test_bitsandbytes_leaves_stacked_experts_alone(written, precision, linear_bytes, expert_bytes):
    parts = "self.mlp = type('Experts', (nn.Module,), {})(); self.mlp.up = nn.Parameter(torch.empty(4, 1024, 1024))"
    traced = Tracing(ModelSource(function=written(around("return x", parts)))).trace(Recipe("infer", precision))
    assert traced.memory.weights_bytes == (linear_bytes + 4 * expert_bytes) * MIB


def test_a_stand_in_takes_an_image_at_the_size_of_the_job():
    shape = Shape("vit", 10**6, 1, 128, 4, 4, 32, 256, 0, causal=False, labels=2, patch=16, image_size=32)
    small, large = (Tracing(ModelSource(shape=shape)).trace(Recipe("infer", seq_len=n**2 + 1)) for n in (8, 16))
    assert large.memory.activations_bytes == pytest.approx(4 * small.memory.activations_bytes, rel=0.01)


@pytest.mark.parametrize(
    "more", [{"unknown": "It is new."}, {"uncached_layers": 1}, {"encoder_tokens": 1500}, {"window": 64}], ids=str
)
def test_no_stand_in_is_traced_for_what_it_does_not_resemble(more):
    with pytest.raises(UntraceableError, match="own class"):
        Tracing(ModelSource(shape=decoder(2, **more))).trace(Recipe("infer", seq_len=128))


def test_a_router_is_taken_to_deal_its_tokens_evenly(written):
    body = (
        "chosen = x[:, :4].topk(2).indices; "
        "return sum(each(x[(chosen == n).any(-1)]).sum() for n, each in enumerate(self.experts))"
    )
    code = around(body, "self.experts = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(4))")
    traced = Tracing(ModelSource(function=written(code))).trace(FP32._replace(mode="infer"))
    assert traced.flops == (1 + 2) * 2 * 256 * WIDE**2
    assert any("expert" in note for note in traced.notes)


def test_example_inputs_take_the_batch_and_no_weight_takes_memory(written):
    code = (
        "def build(): return nn.Bilinear(2**10, 2**10, 2**8, bias=False), (torch.ones(2, 2**10), torch.ones(2, 2**10))"
    )
    tracing = Tracing(ModelSource(function=written(code)))
    memory = tracing.trace(Recipe("infer", "fp32", batch=256)).memory
    assert (memory.weights_bytes, memory.activations_bytes) == (2**30, 2.25 * MIB)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def other(): pass", "net.py has no function build"),
        ("def build(): return 3", "returned int"),
        ("def build(): return 1 / 0", "ZeroDivisionError at line 2 of net.py"),
        ("def build(): raise SystemExit('no data')", "no data"),
        ("def build(): return nn.LayerNorm(4)", r"Return \(module, example_input\)"),
        (around("return x[: x.argmax().item()]"), "reads a tensor's values at line 7 of net.py"),
    ],
)
def test_a_function_that_cannot_be_traced_says_why(written, code, words):
    with pytest.raises(UntraceableError, match=words):
        Tracing(ModelSource(function=written(code))).trace(FP32)


def test_the_child_reports_progress_and_its_crash_is_an_error(written):
    said = []
    code = "import os\ndef build(): print('the last words', flush=True); os._exit(7)"
    with client.Tracer(function=written(MLP), progress=lambda share, words: said.append(words)) as tracer:
        assert tracer.trace(FP32).parameters == 2 * WIDE**2
        tracer.source = ModelSource(function=written(code), input_shape=(4,))
        with pytest.raises(UntraceableError, match=r"exit status 7\): the last words"):
            tracer.trace(FP32)
    assert said[0] == "Importing PyTorch" and "Tracing Sequential at batch 256" in said


def test_missing_torch_is_an_error_of_its_own(monkeypatch):
    monkeypatch.setattr(client.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(TorchMissingError, match="pip install torch"), client.Tracer(shape=decoder(1)) as tracer:
        tracer.trace(FP32)


@pytest.mark.parametrize(
    ("sharding", "expected"),  # gigabytes of a billion parameters in bf16 over four GPUs, from the ZeRO paper's rules
    [("ddp", (2, 4, 4)), ("zero1", (2, 2, 1)), ("zero2", (2, 0.5, 1)), ("fsdp", (0.5, 0.5, 1))],
)
def test_sharding_divides_the_states_and_leaves_the_activations(sharding, expected):
    traced = Traced({"backward": Memory(2e9, 2e9, 4e9, 3e9)}, 10**9, 10**9, 0, "net", "function", layers=100)
    memory = memory_per_gpu(traced, None, Recipe(data=4, sharding=sharding))
    assert [part / 1e9 for part in memory[:4]] == pytest.approx([*expected, 3], abs=0.05)


def test_tensor_parallelism_divides_the_cache_and_needs_a_shape():
    shape, recipe = decoder(2), Recipe("infer", seq_len=4096, tensor=2)
    traced = Tracing(ModelSource(shape=shape)).trace(recipe)
    assert memory_per_gpu(traced, shape, recipe).kv_cache_bytes == traced.memory.kv_cache_bytes / 2
    with pytest.raises(UntraceableError, match="config"):
        memory_per_gpu(traced, None, recipe)
