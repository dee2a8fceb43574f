"""Read the metrics of dcgm-exporter or `gputop serve` from Prometheus."""
