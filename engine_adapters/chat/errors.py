from collections.abc import Iterator
from contextlib import contextmanager


class RenderError(ValueError):
    """A tokenizer that cannot be loaded, or a request that cannot be tokenized. The text never quotes a prompt."""


@contextmanager
def malformed_requests() -> Iterator[None]:
    """Bodies are read without validating them first, so a wrong type can surface as any exception.

    Only the exception's class is kept: its text, a template's own `raise_exception` included, may quote the prompt.
    """
    try:
        yield
    except RenderError:
        raise
    except Exception as error:
        raise RenderError(
            f"the request does not have the shape that its API asks for ({type(error).__name__})"
        ) from None
