"""From a source to a program: variants, the cache, saved files and pickles."""
