"""Sessions in which a card, its cooling, its power or its links are at fault."""

from collections.abc import Callable
from typing import Any

from benchmarks.rules import machines
from benchmarks.rules.activity import SPIN, Job, blend, spread
from benchmarks.rules.stage import Case, Draw, Expected, Kind, Quirk, Stage, Truth
from gputop.advisor.session.hardware import Link
from gputop.samples import Event, Gpu

POWER_CAP, HW_SLOWDOWN, SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80
HARDWARE_XIDS = (48, 64, 95, 119)  # double-bit ECC, a remap not recorded, an uncontained error, a GSP timeout
LEAST_LINK_USE = 0.05
CLEARLY_SLOWER = 0.75  # of the other ranks' speed: beyond what differences between healthy chips could explain


def with_health(from_s: float, **values: Any) -> Quirk:
    """Return a quirk that sets these fields of a GPU's health from `from_s` on."""
    return lambda t, gpu: gpu._replace(health=gpu.health._replace(**values)) if t >= from_s else gpu


def _with_reading(gpu: Gpu, **values: Any) -> Gpu:
    return gpu._replace(reading=gpu.reading and gpu.reading._replace(**values))


def slowed(gpu: Gpu, mask: int, clock: float, power: float | None = None) -> Gpu:
    """Return the GPU throttled for the reasons in `mask`. `clock` and `power` are shares of their normal values."""
    now, power = gpu.reading, power or 0.2 + 0.8 * clock**1.3
    assert now and now.sm_clock_mhz and now.power_w
    return _with_reading(
        gpu,
        throttle_mask=mask,
        sm_clock_mhz=round(now.sm_clock_mhz * clock / 15) * 15,
        power_w=round(now.power_w * power, 1),
        energy_j=now.energy_j and round(now.energy_j * power),
    )


def _slow_card(stage: Stage, job: Job, speed: float, fault: Expected, about: str) -> Case:
    """Finish a session in which one card runs at `speed`, and any other ranks wait for it in the all-reduce."""
    job.odd_rank = fault.gpus[0]
    job.run(stage.rng, stage.seconds, blend(job.work, SPIN, speed), job.work)
    expected: tuple[Expected, ...] = (fault,)
    if len(job.gpus) > 1:
        expected += (fault._replace(rule="straggler", shows=stage.view.host and speed <= CLEARLY_SLOWER),)
    return stage, Truth(about, expected)


def thermal_throttle(draw: Draw) -> Case:
    stage = Stage(draw)
    rng, job = stage.rng, stage.training()
    index, onset_s = rng.choice(stage.gpus), stage.onset(job)
    what, mask, clock = rng.choice(
        (
            ("core", SW_THERMAL, rng.uniform(0.55, 0.85)),
            ("core", SW_THERMAL, rng.uniform(0.55, 0.85)),
            ("memory", SW_THERMAL, rng.uniform(0.6, 0.85)),
            ("core", HW_THERMAL | HW_SLOWDOWN, rng.uniform(0.25, 0.5)),
        )
    )
    period_s, duty = rng.uniform(7, 30), rng.choice((1, 1, rng.uniform(0.55, 0.9)))

    def hot(t: float, gpu: Gpu) -> Gpu:
        assert gpu.reading and gpu.reading.temperature_c and gpu.device.slowdown_temperature_c
        heat = min(max(1 + (t - onset_s) / 40, 0), 1)
        peak_c = 76 if what == "memory" else gpu.device.slowdown_temperature_c - 2 * (mask == SW_THERMAL)
        gpu = _with_reading(gpu, temperature_c=round(heat * peak_c + (1 - heat) * gpu.reading.temperature_c))
        if what == "memory":
            gpu = with_health(0, memory_temperature_c=round(75 + 20 * heat))(t, gpu)
        return slowed(gpu, mask, clock) if t >= onset_s and (t - onset_s) % period_s <= duty * period_s else gpu

    stage.quirks[index] = hot
    fault = Expected("thermal-throttle", (index,), onset_s, stage.view.detailed)
    about = f"a hot {what} ({mask:#x}) holds the clock at {clock:.0%} for {duty:.0%} of the time"
    return _slow_card(stage, job, 1 - duty * (1 - clock), fault, about)


def power_brake(draw: Draw) -> Case:
    stage = Stage(draw)
    rng, job = stage.rng, stage.training()
    index, onset_s = rng.choice(stage.gpus), stage.onset(job)
    mask, clock = rng.choice((POWER_BRAKE | HW_SLOWDOWN, HW_SLOWDOWN)), rng.uniform(0.2, 0.5)
    stage.quirks[index] = lambda t, gpu: slowed(gpu, mask, clock) if t >= onset_s else gpu
    fault = Expected("power-throttle", (index,), onset_s, stage.view.detailed)
    return _slow_card(stage, job, clock, fault, f"clock reason {mask:#x} holds the clock at {clock:.0%}")


def low_power_limit(draw: Draw) -> Case:
    stage = Stage(draw, cards=[card_id for card_id in machines.ALL if card_id not in ("t4", "l4")])  # they go no lower
    rng, job = stage.rng, stage.training(stage.good_work()._replace(power=stage.rng.uniform(0.88, 1.05)))
    index, onset_s, share = rng.choice(stage.gpus), stage.onset(job), rng.uniform(0.42, 0.68)
    limit_w, clock = round(stage.machine.model.limit_w * share / 5) * 5, share**0.6

    def capped(t: float, gpu: Gpu) -> Gpu:
        assert gpu.reading and gpu.reading.power_w
        if t >= onset_s and gpu.reading.power_w > limit_w:
            gpu = slowed(gpu, POWER_CAP, clock, limit_w * (0.98 + t * 7.3 % 0.03) / gpu.reading.power_w)
        return with_health(onset_s, power_limit_w=limit_w)(t, gpu)

    stage.quirks[index] = capped
    fault = Expected("power-throttle", (index,), onset_s, stage.view.named)
    stage, truth = _slow_card(stage, job, clock, fault, f"a power limit at {share:.0%} of the default")
    return stage, truth._replace(misleading=("power-cap",) * (len(stage.gpus) == 1))


def _ailing(stage: Stage, rule: str, about: str, shows: bool, quirk: Callable[[float], Quirk]) -> Case:
    """Return a session in which one card shows a quirk from some onset on, while the job keeps running."""
    job = stage.training()
    index, onset_s = stage.rng.choice(stage.gpus), stage.onset(job)
    stage.quirks[index] = quirk(onset_s)
    job.run(stage.rng, stage.seconds)
    return stage, Truth(about, (Expected(rule, (index,), onset_s, shows),))


def slow_pcie(draw: Draw) -> Case:
    stage = Stage(draw)
    name, value = stage.rng.choice((("pcie_gen", 1), ("pcie_gen", 2), *(("pcie_width", n) for n in (1, 4, 8))))
    about = f"{name} is {value} under load"

    def slow_and_in_use(at_s: float) -> Quirk:
        """A slow link that carries next to nothing is only a remark, so this job sends some data over it."""

        def quirk(t: float, gpu: Gpu) -> Gpu:
            gpu = with_health(at_s, **{name: value})(t, gpu)
            link = Link(gpu.health.pcie_gen or 1, gpu.health.pcie_width or 1)
            rx_mibs = gpu.reading and gpu.reading.pcie_rx_mibs
            return _with_reading(gpu, pcie_rx_mibs=rx_mibs and max(rx_mibs, round(LEAST_LINK_USE * link.mibs)))

        return quirk

    return _ailing(stage, "link-degraded", about, stage.view.detailed, slow_and_in_use)


def link_errors(draw: Draw) -> Case:
    if draw.rng.random() < 0.5:
        stage = Stage(draw, gpus=(4, 8), cards=machines.NVLINKED, needs="live")
        links = stage.machine.nvlinks or 0
        up = stage.rng.choice((0, links // 2, links - 2))
        return _ailing(
            stage, "link-degraded", f"{up} of {links} NVLinks up", True, lambda at_s: with_health(at_s, nvlinks=up)
        )
    stage = Stage(draw, needs="live")
    per_s = spread(stage.rng, 1, 500)

    def replaying(at_s: float) -> Quirk:
        return lambda t, gpu: with_health(at_s, pcie_replays=int((t - at_s) * per_s))(t, gpu)

    return _ailing(stage, "link-degraded", f"{per_s:.0f} PCIe replays a second", True, replaying)


def bad_memory(draw: Draw) -> Case:
    stage = Stage(draw, cards=machines.REMAPPING)
    if stage.view.live and stage.rng.random() < 0.5:
        return _ailing(stage, "gpu-fault", "a failed remap", True, lambda at_s: with_health(at_s, remap_failed=True))
    count = stage.rng.choice((1, 2, 30))
    about = f"{count} uncorrected ECC error(s)"
    return _ailing(
        stage, "gpu-fault", about, stage.view.detailed, lambda at_s: with_health(at_s, ecc_uncorrected=count)
    )


def dying_card(draw: Draw) -> Case:
    """Return a session in which a card fails. The job dies with it, or its other ranks wait for it for ever."""
    stage = Stage(draw, needs="live")
    rng, job = stage.rng, stage.training()
    job.run(rng, rng.uniform(job.now_s + 20, stage.seconds * 0.7))
    index, onset_s, lost = rng.choice(stage.gpus), job.now_s, rng.random() < 0.5
    code = rng.choice((79, None)) if lost else 119 if stage.machine.card.desktop else rng.choice(HARDWARE_XIDS)
    if code:
        stage.events.append((onset_s, Event("xid", index, code)))
    if lost:
        stage.quirks[index] = lambda t, gpu: gpu._replace(reading=None, status="lost") if t >= onset_s else gpu
    job.do(stage.seconds, SPIN)
    if not lost or len(job.gpus) == 1:
        job.ended_s = onset_s + rng.uniform(1, 10)
    about = f"{'a lost GPU' if lost else 'a crash'}, with Xid {code or 'unseen'}"
    return stage, Truth(about, (Expected("gpu-fault", (index,), onset_s),), excused=("hang",))


KINDS: tuple[Kind, ...] = (
    *(thermal_throttle, thermal_throttle, power_brake, low_power_limit),
    *(slow_pcie, link_errors, bad_memory, dying_card),
)
