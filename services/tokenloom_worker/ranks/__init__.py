"""The processes that one model is split between. Rank 0 is the worker, and leads the others."""
