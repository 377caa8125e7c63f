"""The operations of a pass: for each, its arguments and the kernel that runs one task."""
