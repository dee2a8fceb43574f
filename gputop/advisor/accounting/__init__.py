"""Where GPU time and money went."""
