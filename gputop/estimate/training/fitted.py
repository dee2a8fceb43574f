"""Written by `python -m benchmarks.plan FOLDER --write`. coefficients.py explains each value."""

from gputop.estimate.training.coefficients import Coefficients, CommunicationCoefficients, KernelCoefficients, Spread

FITTED = Coefficients(
    kernels=KernelCoefficients(
        matmul_share=1,
        watts_per_tflop=0.789,
        power_exponent=2,
        generation_gain=1.41,
        fp8_share=0.764,
        softmax_tflops_per_sm_ghz=0.753,
        activation_moves=26.9,
        logit_moves=17.3,
        launch_ms=1.19,
    ),
    communication=CommunicationCoefficients(
        pcie_share=0.8,
        host_share=0.248,
        pcie_crowding=0.0276,
        host_crowding=0.0297,
        overlap=0.3,
        straggler_share=0.0193,
    ),
    spreads={
        "calibrated": Spread(slower=0.0686, faster=0.0708),
        "card": Spread(slower=0.175, faster=0.18),
        "host": Spread(slower=1.61, faster=1.61),
        "model": Spread(slower=0.0555, faster=0.0656),
        "nvlink": Spread(slower=1.61, faster=0.0104),
        "pcie": Spread(slower=0.0104, faster=1.61),
    },
)
