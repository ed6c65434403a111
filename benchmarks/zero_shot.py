"""SigLIP's zero-shot answers against transformers' own. Takes WordNet class folders, and a count."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from timm.data import ImageNetInfo

import feint
from benchmarks.timing import show
from feint.core.io.images import image_files, open_image

REPOSITORY = "google/siglip-base-patch16-224"

if __name__ == "__main__":
    folders = sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir())
    files = [file for folder in folders for file in image_files(folder)]
    files = files[:: max(len(files) // int(sys.argv[2]), 1)] if sys.argv[2:] else files
    photos = [open_image(file) for file in files]
    words = [ImageNetInfo().label_name_to_description(each.name).partition(",")[0] for each in folders]
    with torch.no_grad():
        model: Any = feint.load_model(f"hf:{REPOSITORY}", classes=[folder.name for folder in folders])
        ours = model(torch.stack([model.pixels(photo, 3) for photo in photos]))
        inputs = transformers.AutoProcessor.from_pretrained(REPOSITORY)(
            text=[f"This is a photo of {word}." for word in words],
            images=photos,
            padding="max_length",
            return_tensors="pt",
        )
        theirs = transformers.AutoModel.from_pretrained(REPOSITORY)(**inputs).logits_per_image
    same = int((ours.argmax(1) == theirs.argmax(1)).sum())
    show([{"photos": len(photos), "same answer": same, "largest gap": f"{(ours - theirs).abs().max():.1e}"}])
    sys.exit(same < len(photos))
