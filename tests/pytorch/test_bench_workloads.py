"""What `gputop bench` measures with, on the CPU and at small sizes."""

import pytest


@pytest.fixture
def workloads(monkeypatch):
    pytest.importorskip("torch")
    from gputop.pytorch.bench import workloads

    small = {"CPU_SIDE": 128, "CPU_COPY_BYTES": 2**20, "BERT_WIDTH": 24, "BERT_VOCABULARY": 50, "SEQUENCE": 8}
    for name, value in small.items():
        monkeypatch.setattr(workloads, name, value)
    return workloads


def ends(*tests):
    from gputop.pytorch.bench.child import measure

    said = []
    measure("cpu", dict.fromkeys(tests, 0.005), lambda say, **facts: said.append(facts) if say == "end" else None)
    return dict(zip(tests, said))


def test_every_test_runs_on_the_cpu_or_says_that_it_needs_a_gpu(workloads):
    from gputop.commands.bench.results import TESTS

    found = ends(*TESTS)
    skipped = [test for test, end in found.items() if end.get("detail") == "needs a GPU"]
    assert skipped == ["matmul-tf32", "matmul-fp8", "transfer-in", "transfer-out"]
    assert all(len(found[test]["values"]) >= 3 for test in TESTS if test not in skipped)


def test_rates_count_two_operations_a_product_and_two_passes_a_copy(workloads, monkeypatch):
    monkeypatch.setattr(workloads.Device, "seconds_each", lambda self, work, calls=1: (work(), 0.001)[1])
    found = {test: end["values"][0] for test, end in ends("matmul-bf16", "memory", "encoder-1").items()}
    assert found == pytest.approx({"matmul-bf16": 0.004194304, "memory": 2.097152, "encoder-1": 1})


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8"])
@pytest.mark.parametrize("error", [12.0, float("nan")])
def test_one_wrong_element_is_found_in_the_first_product_or_a_later_one(workloads, precision, error):
    for good_ones, place in ((0, (2, 4)), (2, (77, 101))):
        product = workloads.Product(workloads.Device("cpu"), precision, 128)
        for _ in range(good_ones):
            product()
            product.check()
        product()
        product.result[place] += error
        with pytest.raises(workloads.WrongResultError):
            product.check()


def test_a_failure_loses_only_its_own_test_unless_the_device_is_gone(workloads, monkeypatch):
    def fails(message, for_good=False):
        def workload(device, seconds):
            if for_good:
                device.check = lambda: 1 / 0
            raise RuntimeError(message)

        return workload

    monkeypatch.setitem(workloads.WORKLOADS, "full", fails("CUDA out of memory. Tried to allocate 2 GiB"))
    monkeypatch.setitem(workloads.WORKLOADS, "gone", fails("CUDA error: launch failure\nFor debugging…", True))
    found = ends("full", "memory", "gone", "matmul-fp32")
    assert [(end["outcome"], end.get("detail")) for end in found.values()] == [
        ("failed", "out of memory"),
        ("ok", None),
        ("crashed", "CUDA error: launch failure"),
    ]
