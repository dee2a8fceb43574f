"""The text of gpustat, nvidia-smi -q and tegrastats, logs made on Windows, and codecarbon's totals."""

from datetime import datetime, timezone

import pytest

from gputop.errors import GputopError
from tests.collectors.logs.reading import opened, read
from tests.support import MIB

NOON_S = datetime(2025, 3, 14, 12, tzinfo=timezone.utc).timestamp()


def load(gpu):
    used_bytes = gpu.reading.memory_used_bytes
    return gpu.reading.util_pct, used_bytes and used_bytes / MIB, gpu.reading.power_w


def test_gpustat_with_all_its_options():
    listing = """\
\x1b[1mlab-7\x1b[m   Fri Mar 14 12:00:{:02} 2025  535.104.05
[0] Tesla V100-PCIE-32GB | 71°C,  30 %,  88 % (E:  12 %  D:   5 %),  201 / 250 W | 30100 / 32768 MB | bo:python/77(30090M)
 └─     77 ( 100%,  4GB): python train.py
[1] Tesla V100-PCIE-32GB | 35°C,  ?? %,  ?? % (E:  ?? %  D:  ?? %),   ?? / 250 W |     3 / 32768 MB |
"""  # noqa: E501
    samples, notes = read(listing.format(0) + listing.format(30))
    first, second = samples[1].gpus
    assert [sample.time_s - NOON_S for sample in samples] == [0, 30] and not notes
    assert (samples[0].host.name, samples[0].host.driver) == ("lab-7", "535.104.05")
    assert (load(first), load(second)) == ((88, 30100, 201), (None, 3, None))
    assert (first.health.fan_pct, first.health.encoder_pct, first.health.power_limit_w) == (30, 12, 250)


def test_gpustat_without_its_header():
    line = "[0] Tesla T4 | 50'C, {} %,  61 W |  900 / 15360 MB |\n"
    assert [load(sample.gpus[0]) for sample in read(line.format(10) + line.format(20))[0]] == [
        (10, 900, 61),
        (20, 900, 61),
    ]
    (sample,), _ = read("Fri Mar 14 12:00:00 UTC 2025\n" + line.format(10))
    assert (sample.time_s, sample.host.name) == (NOON_S, None)


QUERY = """
==============NVSMI LOG==============

Timestamp                                 : Fri Mar 14 12:00:{:02} 2025
Driver Version                            : 570.86.10

Attached GPUs                             : 2
GPU 00000000:17:00.0
    Product Name                          : NVIDIA L4
    Clocks Event Reasons
        SW Power Cap                      : Active
        HW Slowdown                       : Not Active
            HW Thermal Slowdown           : Not Active
    BAR1 Memory Usage
        Used                              : 2 MiB
    FB Memory Usage
        Used                              : 9000 MiB
    Utilization
        GPU                               : 97 %
    GPU Memory Power Readings
        Average Power Draw                : 9.00 W
    GPU Power Readings
        Average Power Draw                : 71.50 W
        Current Power Limit               : 72.00 W
    Clocks
        SM                                : 1200 MHz
    Max Clocks
        SM                                : 2040 MHz
    Processes
        GPU instance ID                   : N/A
        Process ID                        : 4321
            Type                          : C
            Name                          : python
            Used GPU Memory               : 8990 MiB

GPU 00000000:31:00.0
    Product Name                          : NVIDIA L4
    Utilization
        Gpu                               : 0 %
    Power Readings
        Power Draw                        : 16.25 W
    Processes                             : None
"""


def test_the_text_of_a_query_is_read_by_its_sections():
    samples, notes = read(QUERY.format(0) + QUERY.format(5))
    busy, idle = samples[1].gpus
    assert [sample.time_s - NOON_S for sample in samples] == [0, 5] and not notes
    assert (load(busy), load(idle)) == ((97, 9000, 71.5), (0, None, 16.25))
    assert (busy.reading.sm_clock_mhz, busy.device.max_sm_clock_mhz, busy.reading.throttle_mask) == (1200, 2040, 4)
    assert [placed[:3] for placed in samples[1].placements] == [(4321, 0, 8990 * MIB)]


def test_a_query_that_is_cut_in_a_number_does_not_give_its_first_digits():
    (sample,), _ = read(QUERY.format(0).partition("7 %")[0])
    assert load(sample.gpus[0]) == (None, 9000, None)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("GR3D_FREQ 41%@921 GPU@46.5C POM_5V_IN 5000/4800 POM_5V_GPU 2500/1900", (41, 921, 46.5, 2.5)),
        ("GR3D_FREQ 99%@[1098,1098] gpu@60C VDD_GPU_SOC 9000mW/8000mW", (99, 1098, 60, None)),
        ("GR3D_FREQ 7% gpu@-256C VDD_CPU_GPU_CV 4959mW/3943mW", (7, None, None, None)),
    ],
)
def test_tegrastats_gives_only_the_gpus_own_figures(fields, expected):
    line = f"03-04-2025 12:00:0{{}} RAM 1234/3964MB (lfb 12x4MB) CPU [10%@1479,off] EMC_FREQ 10%@1600 {fields}\n"
    samples, _ = read(line.format(0) + line.format(2))
    reading = samples[0].gpus[0].reading
    assert (reading.util_pct, reading.sm_clock_mhz, reading.temperature_c, reading.power_w) == expected
    assert [sample.time_s - NOON_S for sample in samples] == [-10 * 86400, -10 * 86400 + 2]
    assert reading.memory_used_bytes is None


@pytest.mark.parametrize(
    "clock",
    [
        "C:\\Users\\bo>date /T\nFri 03/{day}/2025\n\nC:\\Users\\bo>time /T\n{hour:02}:00 PM\n",
        "{day}.03.2025\n{hour_of_day}:00\n",
        "{hour_of_day}:00:00,00\n2025/03/{day} 周五\n",
    ],
)
def test_a_batch_files_date_and_time_are_one_clock(clock):
    query = "C:\\Users\\bo>nvidia-smi --query-gpu=utilization.gpu,power.draw --format=csv\n"
    query += "utilization.gpu [%], power.draw [W]\n70 %, 150.00 W\n"
    moments = [(14, 1), (14, 9), (15, 2), (17, 3)]
    text = "".join(clock.format(day=day, hour=hour, hour_of_day=hour + 12) + query for day, hour in moments)
    samples, notes = read(text.replace("\n", " \r\n"), gpu_name="Tesla T4")
    assert [((sample.time_s - NOON_S) / 3600, len(sample.gpus)) for sample in samples] == [
        (hours, 1) for hours in (1, 9, 26, 75)
    ]
    assert not notes


def test_gpu_z_with_zeros_where_a_crash_lost_a_line_end():
    header = "   Date   , GPU Temperature [°C] , GPU Load [%] , Memory Used [MB] , Board Power Draw [W] , CPU Temperature [°C] ,"  # noqa: E501
    row = "2025-03-14 12:00:0{} ,  61.0 ,  {} ,  2100 ,  130.5 ,  55.0 ,"
    text = header + "\0" * 300 + row.format(0, 80) + "\r\n" + row.format(1, 81) + "\0" * 9 + row.format(7, 82) + "\r\n"
    samples, _ = read(text.encode("cp1252"))
    assert [load(sample.gpus[0]) for sample in samples] == [(util, 2100, 130.5) for util in (80, 81, 82)]


@pytest.mark.parametrize("columns", [(), ["timestamp", "_", "_", "power.draw", "_", "_", "name"]])
def test_codecarbons_totals_are_named_and_never_read_as_a_log(columns):
    text = "timestamp,run_id,emissions,gpu_power,gpu_energy,energy_consumed,gpu_model\n"
    for run, kwh in (("a", 0.1), ("a", 0.5), ("b", 2)):
        text += f"2025-03-14T12:00:00,{run},0.2,70,{kwh},3,2 x Tesla T4\n"
    with pytest.raises(GputopError, match=r"codecarbon.*2 runs, 2\.500 kWh of GPU energy, 2 x Tesla T4"):
        opened(text, columns=columns)
