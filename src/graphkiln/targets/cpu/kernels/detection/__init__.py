"""The operators that end an object detector."""
