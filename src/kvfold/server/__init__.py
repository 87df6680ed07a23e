"""An HTTP server for OpenAI's APIs, Anthropic's and Ollama's.

It has two halves, joined by `service.Service`. The front (`app`) speaks HTTP and knows no model. The `registry` loads
models, each behind a `worker`, and knows no HTTP. With one process they share an event loop; with `replicas`, Ray Serve
runs a registry in each.
"""
