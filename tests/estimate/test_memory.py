import pytest

from gputop.catalog import Catalog
from gputop.commands.fit.predictors import TracePredictor
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.memory.states import adapter_parameters, model_states
from gputop.estimate.models.config import shape_of
from gputop.estimate.models.sizes import shape_of_size
from gputop.units import GIB, MIB
from tests.estimate.models.configs import DEEPSEEK_V3, LLAMA_7B, MISTRAL, MIXTRAL

LLAMA = shape_of(LLAMA_7B, "llama")
INFER = Recipe(mode="infer")


def peak(shape=LLAMA, **settings):
    return peak_by_formula(shape, Recipe(**settings)).peak_bytes


@pytest.mark.parametrize(("sharding", "gb"), [("ddp", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)])
def test_sharded_state_is_as_in_the_zero_paper(sharding, gb):
    """Its first figure: 7.5B parameters on 64 GPUs (Rajbhandari and others, 2020)."""
    shape = shape_of_size("7.5b")
    held = model_states(shape, Recipe(mixed=True, data=64, sharding=sharding), Stage(shape.layers))
    assert sum(held[:3]) == pytest.approx(gb * 1e9, rel=0.02)


def test_adapters_have_the_count_that_peft_prints():
    assert adapter_parameters(LLAMA, Recipe(mode="lora")) == 4_194_304
    every = ("q", "k", "v", "o", "gate", "up", "down")
    assert adapter_parameters(LLAMA, Recipe(mode="lora", lora_rank=16, lora_targets=every)) == 39_976_960


@pytest.mark.parametrize(
    ("config", "bytes_a_token"), [(LLAMA_7B, 512 * 1024), (MISTRAL, 128 * 1024), (DEEPSEEK_V3, 61 * 576 * 2)]
)
def test_the_cache_follows_the_kind_of_attention(config, bytes_a_token):
    memory = peak_by_formula(shape_of(config, "m"), INFER._replace(batch=3, seq_len=1, new_tokens=999))
    assert memory.kv_cache_bytes == 3000 * bytes_a_token and memory.gradients_bytes == memory.optimizer_bytes == 0


def test_a_sliding_window_bounds_the_cache_of_what_is_generated():
    windowed = shape_of(MISTRAL | {"sliding_window": 4096}, "m")
    assert peak_by_formula(windowed, INFER._replace(seq_len=1, new_tokens=30000)).kv_cache_bytes == 4096 * 128 * 1024


def test_every_expert_is_stored_but_only_some_compute():
    mixture, dense = (peak_by_formula(shape_of(each, "m"), Recipe(mode="lora")) for each in (MIXTRAL, MISTRAL))
    assert mixture.weights_bytes == pytest.approx(2 * 46.7e9, rel=0.001)
    assert 1.3 < mixture.activations_bytes / dense.activations_bytes < 2.2


def test_only_eager_attention_grows_with_the_square_of_the_length():
    def activations(**settings):
        return peak_by_formula(LLAMA, Recipe(mode="lora", **settings)).activations_bytes

    assert activations(seq_len=8192) / activations(seq_len=4096) == pytest.approx(2, rel=0.01)
    assert activations(seq_len=8192, attention="eager") / activations(seq_len=4096, attention="eager") > 3.5


@pytest.mark.parametrize(
    "saving",
    [
        {"checkpointing": True},
        {"chunked_loss": True},
        {"optimizer": "adamw8bit"},
        {"mode": "lora"},
        {"tensor": 2},
        {"pipeline": 2},
        {"data": 2, "sharding": "fsdp"},
    ],
    ids=str,
)
def test_each_saving_saves(saving):
    assert peak(batch=4, **saving) < peak(batch=4)


def test_dropout_inside_the_mlp_keeps_its_mask_and_its_result():
    plain, recipe = LLAMA._replace(gated=False, activation="relu"), Recipe(batch=8)
    more = sum(peak_by_formula(plain._replace(mlp_dropout=True), recipe)) - sum(peak_by_formula(plain, recipe))
    assert more == (1 + 2) * 11008 * 32 * 8 * 2048


def test_a_pipeline_keeps_the_activations_of_each_pass_in_flight():
    one, four = (peak_by_formula(LLAMA, Recipe(batch=4, pipeline=4), Stage(8, True, False, n)) for n in (1, 4))
    assert four.weights_bytes == pytest.approx(2 * (8 * 202_383_360 + 32000 * 4096), rel=1e-5)
    assert four.activations_bytes / one.activations_bytes == pytest.approx(4, rel=0.05)
    assert peak_by_formula(LLAMA, Recipe(batch=4, pipeline=4)) == four


@pytest.mark.parametrize(
    ("card", "total_mib", "reserved_mib"),
    [
        ("h100-sxm5-80gb", 81559, 480),
        ("l40s", 46068, 609),
        ("t4", 15360, 448),
        ("rtx-3090", 24576, 316),
        ("rtx-a6000", 49140, 570),
    ],
)
def test_a_card_offers_what_its_driver_reports(card, total_mib, reserved_mib):
    assert 0.985 < capacity_bytes(Catalog().cards[card]) / ((total_mib - reserved_mib) * MIB) <= 1


@pytest.mark.parametrize(("start", "room_gib", "largest"), [(1, 80, 230), (500, 80, 230), (1, 11, 10), (8, 9, 0)])
def test_the_largest_batch_is_found_past_a_bend_in_few_traces(start, room_gib, largest):
    traced = []

    def phases(recipe):
        traced.append(recipe.batch)
        return [
            Memory(GIB, activations_bytes=max(9 + recipe.batch / 10, 2.2 + recipe.batch / 3) * GIB),
            Memory(8 * GIB),
        ]

    predictor = TracePredictor(phases, None)
    predictor.memory(Recipe(batch=start))
    assert predictor.largest_batch(Recipe(batch=start), lambda peak: sum(peak) <= (room_gib + 0.01) * GIB) == largest
    assert len(traced) <= 6 and (largest in traced or not largest)
