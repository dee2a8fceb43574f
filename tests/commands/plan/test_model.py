"""The planner's model against arithmetic and known orderings, and its search against brute force."""

from itertools import combinations, groupby, product
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputop.catalog import Catalog, Price
from gputop.commands.plan.layout import Layout, Node, usual_node
from gputop.commands.plan.search import search
from gputop.commands.plan.search_space import FixedSettings, SearchSpace
from gputop.commands.plan.step_time import SpeedModel
from gputop.commands.plan.uncertainty import estimate_speed
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import capacity_bytes, needed_bytes
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.models.shape import Shape
from gputop.estimate.training.compute_time import can_run

CARDS = Catalog().cards
A100, H100, RTX = (CARDS[name] for name in ("a100-sxm4-80gb", "h100-sxm5-80gb", "rtx-4090"))
LLAMA = SpeedModel(Shape("llama", 6_738_415_616, 32, 4096, 32, 32, 128, 11008, 32000))


def layout_on(card, node=None, layers=(32,), **recipe):
    recipe = Recipe(**{"batch": 2, "pipeline": len(layers), **recipe})
    return Layout(recipe, (usual_node(card, recipe.gpus)._replace(**node or {}),) * len(layers), layers)


def test_every_card_stays_under_its_peak_and_over_a_tenth_of_it():
    for card in CARDS.values():
        assert can_run(card, "fp16")
        tflops = (
            6 * LLAMA.shape.parameters * LLAMA.tokens_per_s(layout_on(card, precision="fp16", accumulation=8)) / 1e12
        )
        assert 0.1 < tflops / (card.fp16_tflops or card.fp32_tflops) < 1, card.id


def test_checkpointing_costs_about_a_third_and_lora_saves_about_as_much():
    plain = LLAMA.step_s(layout_on(A100, accumulation=32))
    assert 1.25 < LLAMA.step_s(layout_on(A100, accumulation=32, checkpointing=True)) / plain < 1.4
    assert 0.65 < LLAMA.step_s(layout_on(A100, accumulation=32, mode="lora")) / plain < 0.85


@pytest.mark.parametrize("degrees", [{"data": 4}, {"data": 4, "sharding": "zero3"}, {"tensor": 4}])
def test_speed_follows_the_link_and_a_bridge_joins_only_two(degrees):
    links = ("nvlink", "pcie", "bridge", "host")
    nvlink, pcie, bridge, host = (LLAMA.tokens_per_s(layout_on(A100, {"link": link}, **degrees)) for link in links)
    assert nvlink > pcie == bridge > host


def test_a_slow_network_takes_at_least_as_long_as_the_gradients_need_to_cross_it():
    wire_s = 2 * 15 / 16 * 2 * LLAMA.shape.parameters * 8 / 10e9  # a ring all-reduce of 16-bit gradients at 10 Gbit/s
    assert wire_s < LLAMA.step_s(layout_on(A100, {"network_gbits": 10}, data=16)) < 1.5 * wire_s


def test_a_pipeline_idles_for_its_bubble():
    few, many = (LLAMA.tokens_per_s(layout_on(A100, layers=(8,) * 4, accumulation=n)) for n in (3, 3000))
    assert few / many == pytest.approx(3 / (3 + 4 - 1), rel=0.05)


def test_a_range_widens_and_says_so_where_nothing_was_measured():
    def range_and_features(layout):
        found = estimate_speed(LLAMA, layout)
        return found.tokens_per_s.high / found.tokens_per_s.low, found.unmeasured

    width, names = range_and_features(layout_on(A100, data=2))
    assert names == ()
    for name, layout in {
        "card": layout_on(RTX),
        "tensor": layout_on(A100, tensor=2),
        "pipeline": layout_on(A100, layers=(16, 16)),
        "lora": layout_on(A100, mode="lora"),
    }.items():
        assert range_and_features(layout)[0] > 1.05 * width
        assert range_and_features(layout)[1] == (name,)


def test_the_faster_card_of_a_mixed_pipeline_takes_more_layers():
    nodes = tuple(Node(card, 1, network_gbits=400, price=Price(1)) for card in (A100, H100))
    (point,) = search(SearchSpace(Recipe(mode="lora"), nodes, 64, fixed=FixedSettings(gpus=2)), LLAMA)
    layers = {node.card: n for node, n in zip(point.layout.nodes, point.layout.layers)}
    assert layers[A100] + layers[H100] == 32
    assert 1.5 < layers[H100] / layers[A100] < 3


def every_layout(shape, job, nodes, global_batch):
    """By the rules in docs/reference/plan.md, with none of the search's code. Each comes with its price an hour."""
    for data, tensor, depth in product(range(1, 9), (1, 2), range(1, shape.layers + 1)):
        width = data * tensor
        for order in product(nodes, repeat=depth):
            runs = [(node, len(list(same))) for node, same in groupby(order)]
            inside = [
                ceil(n / (node.gpus // width)) if width <= node.gpus else n * width / node.gpus for node, n in runs
            ]
            if len(runs) > len(set(order)) or any(used > node.copies for used, (node, _) in zip(inside, runs)):
                continue
            if any(width > node.gpus and (width % node.gpus or node.gpus % tensor) for node in order):
                continue
            paid = (used * node.gpus if node.paid_whole else n * width for used, (node, n) in zip(inside, runs))
            price = sum(gpus * node.price.usd_per_hour for gpus, (node, _) in zip(paid, runs))
            shardings = ["ddp", "zero1", "zero2", "zero3"][: 1 if data == 1 else 2 if depth > 1 else 4]
            batches = [n for n in range(1, global_batch + 1) if global_batch % (n * data) == 0]
            splits = combinations(range(1, shape.layers), depth - 1)
            for cuts, batch, sharding, checkpointing in product(splits, batches, shardings, (False, True)):
                recipe = job._replace(batch=batch, accumulation=global_batch // batch // data, sharding=sharding)
                recipe = recipe._replace(data=data, tensor=tensor, pipeline=depth, checkpointing=checkpointing)
                yield Layout(recipe, order, tuple(b - a for a, b in zip((0, *cuts), (*cuts, shape.layers)))), price


def holds(shape, layout):
    recipe, depth = layout.recipe, len(layout.layers)
    for at, (node, layers) in enumerate(zip(layout.nodes, layout.layers)):
        stage = Stage(layers, at == 0, at == depth - 1, min(depth - at, recipe.accumulation))
        if needed_bytes(peak_by_formula(shape, recipe, stage), "formula", recipe.gpus) > capacity_bytes(node.card):
            return False
    return True


@st.composite
def inventories(draw):
    names = st.sampled_from(["h100-sxm5-80gb", "a100-sxm4-40gb", "l40s", "rtx-4090", "rtx-a6000", "rtx-3060", "l4"])
    nodes = []
    for name in draw(st.lists(names, min_size=2, max_size=3, unique=True)):
        gpus, count = draw(st.sampled_from([(1, 1), (1, 2), (2, 1), (3, 1), (2, 2)]))
        price, gbits = Price(draw(st.integers(20, 500)) / 101), draw(st.sampled_from([1, 25, 400]))
        nodes.append(Node(CARDS[name], gpus, count, usual_node(CARDS[name], 8).link, gbits, price, draw(st.booleans())))
    return tuple(nodes)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    inventories(),
    st.integers(3, 5),
    st.sampled_from([2048, 4096, 6144, 8192]),
    st.sampled_from([2, 6, 9]),
    st.sampled_from(["train", "lora"]),
    st.booleans(),
)
def test_the_front_is_that_of_brute_force(nodes, layers, hidden, global_batch, mode, tied):
    parameters = layers * 16 * hidden**2 + (2 - tied) * 32000 * hidden
    shape = Shape("m", parameters, layers, hidden, 2, 2, hidden // 2, 4 * hidden, 32000, tied=tied)
    job, predictor = Recipe(mode=mode, seq_len=4096), SpeedModel(shape)
    tried = [
        (predictor.step_s(one), usd) for one, usd in every_layout(shape, job, nodes, global_batch) if holds(shape, one)
    ]
    expected = []
    for step_s, cost in sorted((float(f"{step_s:.10g}"), step_s * usd) for step_s, usd in tried):
        if not expected or cost < expected[-1] * (1 - 1e-8):
            expected += [step_s, cost]

    front = [point.layout for point in search(SearchSpace(job, nodes, global_batch, exact_batch=True), predictor)]
    assert all(holds(shape, layout) and sum(layout.layers) == layers for layout in front)
    found = [predictor.step_s(layout) * factor for layout in front for factor in (1, layout.usd_per_hour)]
    assert found == pytest.approx(expected, rel=1e-7)


def test_rented_cards_give_the_front_of_their_own_fronts():
    nodes = [usual_node(card, 8)._replace(price=Price(usd)) for card, usd in ((H100, 5), (A100, 2), (RTX, 0.6))]
    space = SearchSpace(
        Recipe(mode="lora"), tuple(nodes), 8, exact_batch=True, fixed=FixedSettings(checkpointing=False)
    )
    alone = [
        (point.token_s, point.spend)
        for node, gpus in product(nodes, (1, 2, 4, 8))
        for point in search(space._replace(nodes=(node,), fixed=space.fixed._replace(gpus=gpus)), LLAMA)
    ]
    expected = sorted(a for a in alone if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in alone))
    assert [(point.token_s, point.spend) for point in search(space._replace(rented_sizes=True), LLAMA)] == expected
