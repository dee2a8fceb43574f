"""dcgm-exporter's metrics, or those of `gputop serve`, as Prometheus has kept them."""
