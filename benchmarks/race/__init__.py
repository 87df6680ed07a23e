"""The race against llama.cpp, OpenVINO GenAI and transformers. `setup` builds the peers, and `__main__` runs it."""
