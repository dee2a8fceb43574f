"""Plant stalls in a real PyTorch job, and see whether gputop names their lines."""
