"""The flags that describe a model and how it is run, which `gputop fit` and `gputop plan` share."""
