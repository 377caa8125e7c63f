"""A check of the worst known requests against the limits: python -m benchmarks.costs"""
