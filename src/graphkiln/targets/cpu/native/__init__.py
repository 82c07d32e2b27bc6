"""The native side of the runtime: the thread pool, the allocator and the bridge from Python."""
