"""Changed copies of a checkpoint."""

import json
import shutil

import safetensors
import safetensors.torch
import xxhash

from outlast_core.output.manifest import rank_file_name


def copy_of(folder, checkpoint):
    return shutil.copytree(checkpoint, folder / "copy" / checkpoint.name)


def edit_manifest(checkpoint, edit):
    path = checkpoint / "manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def rewrite_tensors(folder, checkpoint, change):
    """A copy whose first file holds other tensors, with checksums that match them."""
    checkpoint = copy_of(folder, checkpoint)
    path = checkpoint / rank_file_name(0)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = change(safetensors.torch.load(path.read_bytes()))
    metadata |= {key: xxhash.xxh3_64_hexdigest(t.numpy().tobytes()) for key, t in tensors.items()}
    content = safetensors.torch.save(tensors, metadata)
    path.write_bytes(content)
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    described = {"size": len(content), "checksum": xxhash.xxh3_64_hexdigest(header)}
    edit_manifest(checkpoint, lambda manifest: manifest["files"][0].update(described))
    return checkpoint
