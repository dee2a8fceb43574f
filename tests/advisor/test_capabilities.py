"""The named features and throttle reasons that rules ask for."""

import pytest

from gputop.advisor.capabilities import Capabilities, capabilities_of
from gputop.advisor.throttle_reasons import ThrottleReasons, throttle_reasons
from gputop.samples import SMI_SLOWDOWNS, Device


@pytest.mark.parametrize(
    ("name", "compute_capability", "tensor_cores", "bf16", "fp8"),
    [
        ("GeForce GTX 1080 Ti", 6.1, False, False, False),
        ("GeForce GTX 1660", 7.5, False, False, False),
        ("GeForce RTX 2080 Ti", 7.5, True, False, False),
        ("A100-SXM4-80GB", 8.0, True, True, False),
        ("L4", 8.9, True, True, True),
    ],
)
def test_a_gpu_outside_the_catalog_has_the_features_of_its_model(name, compute_capability, tensor_cores, bf16, fp8):
    features = capabilities_of(None, Device(0, name=name, compute_capability=compute_capability))
    assert (features.has_tensor_cores, features.has_bf16, features.has_fp8) == (tensor_cores, bf16, fp8)


def test_an_unknown_gpu_claims_no_feature():
    assert capabilities_of(None, Device(0)) == Capabilities(is_known=False)


def test_a_hardware_slowdown_is_a_power_brake_unless_heat_explains_it():
    slowdown, heat = SMI_SLOWDOWNS["hw_slowdown"], SMI_SLOWDOWNS["hw_thermal_slowdown"]
    assert throttle_reasons(slowdown) == ThrottleReasons(are_reported=True, power_brake=True)
    assert throttle_reasons(slowdown | heat) == ThrottleReasons(are_reported=True, heat=True)


def test_no_reasons_differ_from_reasons_that_are_not_reported():
    assert throttle_reasons(0).are_reported and not throttle_reasons(None).are_reported
    assert not throttle_reasons(SMI_SLOWDOWNS["sw_power_cap"]).is_fault
