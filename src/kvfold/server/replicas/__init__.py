"""Several registries behind one front, on Ray Serve. `application` is the builder that a Serve config names."""

from collections.abc import Mapping
from typing import Any

from kvfold.extras import needs_extra


def application(args: Mapping[str, Any]) -> Any:
    """The Serve application. `args` holds the options of `kvfold.LLM`, and those of the server but the key."""
    with needs_extra("ray"):
        from kvfold.server.replicas.deployments import bind_front

    return bind_front(args)
