"""Each format by itself. The logs are simulated, or written here with the quirks of real ones."""

import json
from datetime import timezone

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks import simulated_logs as logs
from gputop.cli.main import main
from gputop.collectors.files import demo_path, open_recording
from gputop.errors import GputopError
from gputop.render.json_report.host import report
from gputop.samples import Event, MigInstance
from tests.collectors.logs.reading import opened, read
from tests.support import MIB, fold

PROPERTY = settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
LOADS = st.builds(logs.Load, st.integers(0, 100), st.integers(0, 81920), st.integers(1, 999), st.integers(1, 110))
SWEEPS = st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(LOADS, min_size=n, max_size=n), min_size=1, max_size=12))
BEGAN_S = logs.BEGAN.replace(tzinfo=timezone.utc).timestamp()
FORMATS = pytest.mark.parametrize("name", logs.WRITERS)


def simulated(name, seconds=4):
    return logs.text_of(logs.WRITERS[name](logs.noisy(seconds, gpus=2)))


@FORMATS
@PROPERTY
@given(sweeps=SWEEPS)
def test_what_a_tool_wrote_is_read_back(name, sweeps):
    recording = opened(logs.text_of(logs.WRITERS[name](sweeps)))
    samples = list(recording.samples())
    readings = [[gpu.reading for gpu in sample.gpus] for sample in samples]
    assert [
        [(r.util_pct, r.memory_used_bytes / MIB, r.power_w, r.temperature_c) for r in row] for row in readings
    ] == sweeps
    began_s = 0 if name == "dcgmi-dmon" else BEGAN_S
    assert [sample.time_s for sample in samples] == [began_s + second for second in range(len(sweeps))]
    assert (recording.origin.log_format, recording.origin.clock_assumed) == (name, name == "dcgmi-dmon")
    assert (recording.end_s(), recording.read_share()) == (samples[-1].time_s, 1)
    assert not any("Skipped" in note for note in recording.notes)


@FORMATS
@PROPERTY
@given(
    edits=st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 30),
            st.binary(max_size=6)
            | st.sampled_from(
                [b"\n", b",", b'"', b"-", b"9" * 30, b"1e999", b"nan", b"[", b"}", b"<a>", b"|", b"N/A", b":"]
            ),
        ),
        min_size=1,
        max_size=6,
    )
)
def test_a_damaged_log_gives_a_report_or_a_message(name, edits):
    content = simulated(name).encode()
    for share, removed, inserted in edits:
        at = int(share * len(content))
        content = content[:at] + inserted + content[at + removed :]
    try:
        samples, notes = read(content)
    except GputopError as error:
        assert str(error).startswith("log ")
    else:
        assert [sample.time_s for sample in samples] == sorted(sample.time_s for sample in samples)
        assert json.loads(json.dumps(report(fold(samples), notes), allow_nan=False))["gpus"]


@FORMATS
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: text.rstrip("\n").encode("utf-16-be"),
        lambda text: ("\x1b[32m$ ./watch.sh\x1b[0m\nRéglage\n\n" + text.replace("\n", "\n\n") + "^C\n").encode(
            "cp1252"
        ),
    ],
    ids=["powershell", "bom and cr", "no bom or last newline", "shell noise"],
)
def test_a_log_saved_another_way_gives_the_same_samples(name, save):
    assert read(save(simulated(name)))[0] == read(simulated(name))[0]


@FORMATS
def test_a_log_cut_anywhere_in_its_last_sweep_gives_no_false_value(name):
    text = simulated(name)
    whole = read(text)[0]
    for end in range(len(simulated(name, seconds=3)), len(text), 1 + len(text) // 120):
        samples = read(text[:end])[0]
        assert samples[:3] == whole[:3]
        assert all(gpu == whole[3].gpus[gpu.device.index] for sample in samples[3:] for gpu in sample.gpus)


@pytest.mark.parametrize(
    "text",
    [
        "# gpu   pwr  temp    sm   mem\n# Idx     W     C     %     %\n    0    70    50    80     -\n",
        "#gpu, pwr, gtemp, sm, mem\n#Idx, W, C, %, %\n0, 70, 50, 80, -\n",
        "#;gpu;pwr;gtemp;sm;mem\n#;Idx;W;C;%;%\n;0;70;50;80;-\n",
        "#Entity;GPUTL;POWER;TMPTR\nID;;W;C\nGPU 0;80;70,000;50\n",
        "#Time  gpu  pwr  gtemp  sm  mem\n#HH:MM:SS  Idx  W  C  %  %\n 04:12:44  0  70  50  80  -\n",
        "# Entity  GPUTL  POWER  TMPTR  MCUTL\n      Id\n    GPU 0  80  70.000  50  N/A\n",
        "#Entity  DVNAM  GPUTL  POWER  TMPTR\nID  W  C\nGPU 0  Tesla T4  80  70.0  50\nGPU-I 1  Tesla T4  5  1.0  5\n",
        "2026-03-01 10:00:00 #Entity  GPUTL  POWER  TMPTR\n2026-03-01 10:00:00 GPU 0  80  70.000  50\n",
    ],
)
def test_the_columns_of_either_dmon_are_found_by_name(text):
    (sample,), _ = read(text)
    (gpu,) = sample.gpus
    assert (gpu.reading.util_pct, gpu.reading.power_w, gpu.reading.temperature_c) == (80, 70, 50)
    assert gpu.reading.memory_bus_pct is None


def test_counters_come_in_the_units_of_a_live_reading():
    dmon = read("# gpu pviol tviol mmaact rxpci\n0 30 1 45 900\n")[0][0].gpus[0].reading
    assert (dmon.throttle_mask, dmon.tensor_pct, dmon.pcie_rx_mibs) == (0x24, 45, 900)
    samples, _ = read("#Entity TENSO PCIRX TOTEC\nGPU 0 0.450 2097152 5000\nGPU 0 0.450 2097152 305000\n")
    dcgm = samples[1].gpus[0].reading
    assert (dcgm.tensor_pct, dcgm.pcie_rx_mibs, dcgm.energy_j, dcgm.util_pct) == (45, 2, 300, None)


OLD_TABLE = """Tue Mar  3 10:00:00 2026
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 390.48                 Driver Version: 390.48                    |
|===============================+======================+======================|
|   0  GeForce GTX 108...  Off  | 00000000:01:00.0  On |                  N/A |
|100%   71C    P2   ERR! / 250W |  10781MiB / 11178MiB |     97%      Default |
+-------------------------------+----------------------+----------------------+
|   1  A100-SXM4-40GB      On   | 00000000:02:00.0 Off |                   On |
| N/A   32C    P0    43W / 400W |     14MiB / 40537MiB |     N/A      Default |
|                               |                      |              Enabled |
+------------------+----------------------+-----------+-----------------------+
|  1   13   0   0  |     14MiB /  4864MiB | 14      0 |  1   0    0    0    0 |
|                  |      0MiB /  8191MiB |           |                       |
+-----------------------------------------------------------------------------+
| Processes:                                                       GPU Memory |
|    0      1100      G   /usr/lib/xorg/Xorg                            18MiB |
|    0      2200      C   ...python run.py --api-key=abc             10751MiB |
|    1   13    0     3300      C   python                                 N/A |
+-----------------------------------------------------------------------------+
"""


def test_an_old_table_gives_its_processes_and_mig_and_says_that_a_name_is_cut():
    (sample,), notes = read(OLD_TABLE)
    geforce, a100 = sample.gpus
    assert (geforce.reading.util_pct, geforce.reading.power_w, geforce.health.fan_pct) == (97, None, 100)
    assert (a100.reading.util_pct, a100.health.mig_mode, sample.host.driver) == (None, True, "390.48")
    assert a100.mig == (MigInstance(13, 0, sms=14, memory_used_bytes=14 * MIB, memory_total_bytes=4864 * MIB),)
    assert [(p.pid, p.gpu, p.kind, p.gpu_instance) for p in sample.placements] == [
        (1100, 0, "graphics", None),
        (2200, 0, "compute", None),
        (3300, 1, "compute", 13),
    ]
    assert sample.processes[1].command == "...python run.py --api-key=***"
    assert "GeForce GTX 108..." in notes[0] and "--gpu" in notes[0]


def test_a_table_before_a_csv_is_only_its_preamble():
    recording = opened(OLD_TABLE + simulated("nvidia-smi-csv"))
    assert (recording.origin.log_format, len(list(recording.samples()))) == ("nvidia-smi-csv", 4)
    with pytest.raises(GputopError, match="has no header"):
        opened(OLD_TABLE + simulated("nvidia-smi-csv", seconds=20).partition("\n")[2])


def test_xml_gives_mig_slowdowns_and_errors_and_survives_a_bare_ampersand():
    (sample,), _ = read(
        "<nvidia_smi_log><gpu><mig_devices><mig_device><gpu_instance_id>3</gpu_instance_id></mig_device></mig_devices>"
        "<clocks_throttle_reasons><clocks_throttle_reason_hw_thermal_slowdown>Active"
        "</clocks_throttle_reason_hw_thermal_slowdown></clocks_throttle_reasons>"
        "<ecc_errors><volatile><sram_uncorrectable>1</sram_uncorrectable><dram_uncorrectable>2</dram_uncorrectable>"
        "</volatile></ecc_errors><processes><process_info><pid>7</pid><process_name>/R&D/run</process_name>"
        "</process_info></processes></gpu></nvidia_smi_log>"
    )
    (gpu,) = sample.gpus
    assert (gpu.mig, gpu.reading.throttle_mask) == ((MigInstance(3),), 0x40)
    assert (gpu.health.ecc_uncorrected, gpu.health.ecc_corrected, sample.processes[0].command) == (3, None, "/R&D/run")


def test_scrapes_give_their_timestamps_mig_instances_and_new_xids():
    samples, notes = read(
        "".join(
            f'DCGM_FI_DEV_{metric}{{gpu="0",GPU_I_ID="{instance}",GPU_I_PROFILE="1g.5gb"}} {value} {stamp_ms}\n'
            for stamp_ms, xid in ((1775000000000, 13), (1775000030000, 13), (1775000060000, 79))
            for metric, value in (("POWER_USAGE", 70), ("FB_USED", 100), ("XID_ERRORS", xid))
            for instance in (1, 2)
        )
    )
    assert [sample.time_s for sample in samples] == [1775000000, 1775000030, 1775000060]
    assert [sample.events for sample in samples] == [(), (), (Event("xid", 0, 79),)] and "Xid 13" in notes[-1]
    (gpu,) = samples[0].gpus
    assert (gpu.reading.power_w, gpu.reading.memory_used_bytes, len(gpu.mig)) == (70, 200 * MIB, 2)


def test_gpustat_is_the_same_however_it_is_laid_out_and_its_commands_are_masked():
    lines = simulated("gpustat-json")
    samples, _ = read(lines)
    assert read(logs.text_of(logs.gpustat(logs.noisy(4, 2), indent=4))) == (samples, [])
    assert read(json.dumps([json.loads(line) for line in lines.splitlines()], indent=0)) == (samples, [])
    assert {(p.job, p.user, p.command) for p in samples[0].processes} == {
        ("4000@log", "user1", "python train.py --token *** --batch-size 64")
    }


@pytest.mark.parametrize("name", ["gpustat-json", "dcgm-exporter"])
def test_each_host_of_a_log_reads_as_its_own_file_would(name):
    own = {host: simulated(name).replace("node1", host) for host in ("node1", "node2")}
    samples, notes = read("".join(own.values()))
    for host, text in own.items():
        assert [sample for sample in samples if sample.host.name == host] == read(text)[0]
    assert not notes and [sample.time_s for sample in samples] == sorted(sample.time_s for sample in samples)


def test_a_document_that_was_cut_by_a_restart_costs_only_itself():
    pretty = logs.text_of(logs.gpustat(logs.noisy(2, 2), indent=4))
    samples, notes = read(pretty[: pretty.index('"gpus"') + 10] + pretty)
    assert samples == read(pretty)[0] and "cut short" in notes[0]


def test_an_exported_table_reads_back_with_its_figures_and_its_label(capsys):
    assert main(["export", str(demo_path("fp32"))]) == 0
    recordings = opened(capsys.readouterr().out), open_recording(demo_path("fp32"))
    back, original = ([(s.time_s, s.gpus[0].reading) for s in each.samples()] for each in recordings)
    assert [(t, r.util_pct, r.power_w, r.energy_j) for t, r in back] == [
        (t, pytest.approx(r.mean_util_pct, abs=0.01), r.power_w, r.energy_j) for t, r in original
    ]
    assert recordings[0].origin.simulated and not recordings[0].notes


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("\x1b[?1049h\x1b[22;0;0t\x1b[H\x1b[2JEvery 0,5s: gpustat\x1b[3;1H[0] T4\x1b[4;20H7", "capture of `watch`"),
        ('{"log_history": [{"loss": 2.5, "step": 10}]}', "Trainer's state"),
        ("Time (%),Total Time (ns),Instances,Name\n61.5,123456,12,gemm\n", "a profile"),
        ("GPU 0: Tesla T4 (UUID: GPU-1234)\n", "list of GPUs"),
        ("# gpu   pid  type  sm  mem  command\n# Idx  #  C/G  %  %  name\n  0  77  C  90  40  python\n", "dmon"),
        ("pid, used_gpu_memory [MiB]\n77, 500 MiB\n", "query-compute-apps"),
        (b"PK\x03\x04\x14\0[Content_Types].xml", "Save it as CSV"),
        (b"PK\x03\x04\x14\0gpu.csv", "unzip -p"),
        (json.dumps({"schema": "gputop.report/1", "gpus": []}, indent=2), "--export"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.\n", "did not run"),
        ("\n\n", "empty"),
    ],
)
def test_a_near_miss_is_told_what_to_do(content, advice):
    with pytest.raises(GputopError, match=advice):
        opened(content)


def test_a_table_with_the_banner_of_driver_610_or_from_a_spreadsheet():
    table = simulated("nvidia-smi-table")
    renamed = table.replace("Driver Version", "KMD Version").replace("CUDA Version", "CUDA UMD Version")
    quoted = "".join(f'"{line}",,\n' for line in table.splitlines())
    assert renamed != table and read(renamed)[0] == read(quoted)[0] == read(table)[0]


@pytest.mark.parametrize("label", ["node1: ", " 0: ", "train-1  | "])
def test_tables_with_a_label_on_each_line_are_one_hosts(label):
    (plain,), _ = read(OLD_TABLE)
    (sample, other), _ = read("".join(f"{label}{line}\nother: {line}\n" for line in OLD_TABLE.splitlines()))
    assert (sample.time_s, sample.gpus, sample.placements) == (plain.time_s, plain.gpus, plain.placements)
    assert (sample.host.name, other.host.name, other.gpus) == (label.strip(" :|"), "other", plain.gpus)


def test_tables_with_a_time_on_each_line_take_it():
    lines = OLD_TABLE.splitlines()[1:]
    samples, _ = read("".join(f"[2026-03-03 10:00:0{second}] {line}\n" for second in (0, 5) for line in lines))
    (plain,), _ = read(OLD_TABLE)
    assert [(each.time_s - plain.time_s, each.gpus) for each in samples] == [(0, plain.gpus), (5, plain.gpus)]


def test_gract_alone_stands_in_for_the_utilization():
    samples, notes = read("#Entity   GRACT\nID\nGPU 0     0.950\nGPU 0     0.010\n")
    assert [sample.gpus[0].reading.util_pct for sample in samples] == [95, 1]
    assert sum("GRACT" in note for note in notes) == 1
