"""What runs inside a PyTorch job, and how it gets there. Nothing else imports torch."""
