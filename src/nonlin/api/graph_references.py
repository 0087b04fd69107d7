"""The strings by which a graph of torch.compile or torch.fx refers to an activation, its class and its methods.

Such a graph may be cached or saved, so each string must mean the same in any process.
"""

import base64
import pickle
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from nonlin.api.definition import BY_TOKEN, Definition
from nonlin.graph.storage import digest

KINDS: dict[str, Callable[..., Any]] = {}  # the classes of activations, by name
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # those whose first argument is an activation, by name
_BY_TEXT: WeakValueDictionary[str, Definition] = WeakValueDictionary()  # these have their kernels already


def text_of(token: str) -> str:
    """The text that stands for a definition.

    A definition that can be imported pickles by name, and its formula may be edited between runs. So the text also
    holds the digest of the formula and its defaults, which keeps a compiler from reusing a stale graph.
    """
    definition = BY_TOKEN[token]

    def build() -> str:
        version = f"{digest(definition.program)}{list(definition.defaults.values())}"
        return f"{definition.name}:{version}:{base64.b64encode(pickle.dumps(definition)).decode()}"

    text = definition.program.cached(("text", token), build)
    _BY_TEXT[text] = definition
    return text


def definition_of(text: str) -> Definition:
    """The inverse of `text_of`."""
    return _BY_TEXT.get(text) or pickle.loads(base64.b64decode(text.rpartition(":")[2]))
