"""Written by `python -m benchmarks.plan FOLDER --write`. The classes explain each value."""

from gputop.commands.plan.parameters import Exchanges, Fit, Kernels, Spread

FITTED = Fit(
    kernels=Kernels(
        matrix=1,
        watts_per_tflop=0.789,
        power_exponent=2,
        generation=1.41,
        fp8=0.764,
        attention=0.753,
        traffic=26.9,
        logits=17.3,
        launch_ms=1.19,
    ),
    exchanges=Exchanges(pcie=0.8, host=0.248, pcie_crowding=0.0276, host_crowding=0.0297, overlap=0.3, waiting=0.0193),
    spreads={
        "calibrated": Spread(slower=0.0686, faster=0.0708),
        "card": Spread(slower=0.175, faster=0.18),
        "host": Spread(slower=1.61, faster=1.61),
        "model": Spread(slower=0.0555, faster=0.0656),
        "nvlink": Spread(slower=1.61, faster=0.0104),
        "pcie": Spread(slower=0.0104, faster=1.61),
    },
)
