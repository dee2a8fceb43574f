"""Code that runs beside torch: the probe inside a job, the tracer behind `fit`, and the workloads of `bench`."""
