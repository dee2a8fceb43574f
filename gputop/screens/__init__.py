"""The Textual app: input and painting. What is painted comes from `gputop.render`."""
