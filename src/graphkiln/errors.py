"""The errors that a model, a file or an input can cause."""


class GraphkilnError(Exception):
    """Base of every error that a model, a file or an input can cause."""


class ModelError(GraphkilnError):
    """The model is damaged or invalid, or uses something that graphkiln does not support."""


class InputError(GraphkilnError):
    """The inputs of a run do not suit the model."""


class GuardFailed(InputError):
    """The code assumed something that these inputs contradict; another variant may accept them."""


class NeedsExample(ModelError):
    """Code cannot be generated until a run's inputs show a rank or the value of an `axes` input."""
