"""The pages that show one host."""
