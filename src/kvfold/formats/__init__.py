"""What each cache and weight format means. The plain PyTorch codecs here are the definition that back ends match."""
