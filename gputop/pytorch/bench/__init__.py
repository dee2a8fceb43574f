"""The process in which `gputop bench` measures. It needs only torch, and any Python from 3.9 on."""
