"""The pages that show several hosts."""
