"""From LLVM's text to code that runs: an image for this process, or a C library."""
