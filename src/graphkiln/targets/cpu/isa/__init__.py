"""What differs between CPUs: a description of each, and its matrix instructions."""
