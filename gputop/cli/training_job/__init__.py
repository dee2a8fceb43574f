"""The part of the command line that `gputop fit` and `gputop plan` share: a model, and how it is run."""
