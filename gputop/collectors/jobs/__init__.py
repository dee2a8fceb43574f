"""The processes on the GPUs, the jobs that they form, and the reports of probes inside them."""
