"""Matrix products. Convolution, attention and recurrence are built on them."""
