"""Workloads that run a method on tensors: its latency, its accuracy as a classifier, and its fidelity."""
