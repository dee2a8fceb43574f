"""The JSON report of one host or of a fleet. Its fields are a public interface."""
