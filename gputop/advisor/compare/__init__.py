"""Compare two runs: `trace` follows each, `run` sums it up, `changes` tests the figures and `verdict` weighs them."""
