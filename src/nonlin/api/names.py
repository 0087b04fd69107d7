"""What a name in a captured graph stands for. A graph may be cached or saved, so each holds in any process."""

import base64
import hashlib
import pickle
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from nonlin.api.definition import BY_TOKEN, Definition

KINDS: dict[str, Callable[..., Any]] = {}  # the classes of activations
FUNCTIONS: dict[str, Callable[..., Any]] = {}  # whose first argument is an activation
_BY_TEXT: WeakValueDictionary[str, Definition] = WeakValueDictionary()  # these have their kernels already


def text_of(token: str) -> str:
    """A definition's name, a digest of its formula, which may be edited between runs, and its pickle."""
    definition = BY_TOKEN[token]

    def build() -> str:
        digest = hashlib.sha256(pickle.dumps((definition.program, definition.defaults))).hexdigest()[:16]
        return f"{definition.name}:{digest}:{base64.b64encode(pickle.dumps(definition)).decode()}"

    _BY_TEXT[text := definition.program.cached(("text", token), build)] = definition
    return text


def definition_of(text: str) -> Definition:
    return _BY_TEXT.get(text) or pickle.loads(base64.b64decode(text.rpartition(":")[2]))
