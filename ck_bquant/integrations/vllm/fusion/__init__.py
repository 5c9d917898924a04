"""Rewrites vLLM's compiled graphs, so that only our kernels lie between two of our GEMMs."""
