"""Models as Ollama stores them."""

import hashlib
import json


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_bytes(content))


def pulled(store, name, config=None, **layers):
    """`name` is the manifest's path. Each layer is bytes, or else a value to write as JSON."""

    def blob(content, kind):
        digest = hashlib.sha256(content := _bytes(content)).hexdigest()
        write(store / "blobs" / f"sha256-{digest}", content)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    listed = [blob(content, kind) for kind, content in layers.items()]
    manifest = {"schemaVersion": 2, "layers": listed or None, "config": config and blob(config, "config")}
    write(store / "manifests" / name, manifest)


def _bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()
