"""CLIP and SigLIP as classifiers: an image's score for a class is its likeness to a sentence about it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from feint.classification.models.named import Request
from feint.core.advice import assumed
from feint.core.errors import InputError
from feint.core.notes import add_note

PROMPT = "This is a photo of {}."  # transformers' own default
TEXT_BATCH = 64
_WORDNET = re.compile(r"(n\d{8})(\s.*)?")


class ZeroShot(nn.Module):
    """The image encoder, and a linear head made of the encoded prompts. The text encoder is dropped."""

    def __init__(self, network: Any, tokenizer: Any, prompts: list[str]) -> None:
        super().__init__()
        # SigLIP reads the last position, so it must be padded as it was in training.
        length = network.config.text_config.max_position_embeddings
        padding = "max_length" if "siglip" in network.config.model_type else True
        tokens = tokenizer(prompts, return_tensors="pt", padding=padding, max_length=length, truncation=True)
        tokens.pop("token_type_ids", None)
        with torch.no_grad():
            batches = (
                {key: value[start : start + TEXT_BATCH] for key, value in tokens.items()}
                for start in range(0, len(prompts), TEXT_BATCH)
            )
            texts = torch.cat([_embedding(network.get_text_features(**batch)) for batch in batches])
            del network.text_model
            self.encoder, self.head = network, nn.Linear(texts.shape[1], len(texts))
            self.head.weight.copy_(texts * network.logit_scale.exp())
            self.head.bias.fill_(float(getattr(network, "logit_bias", 0)))
        fact = f'Zero-shot, over {len(prompts)} classes, with prompts such as "{prompts[0]}"'
        add_note(self, assumed(fact, "give --classes, or --model-option prompt=TEXT"))

    def forward(self, images: Tensor, **options: Any) -> Tensor:
        return self.head(_embedding(self.encoder.get_image_features(pixel_values=images, **options)))


def _embedding(output: Any) -> Tensor:
    """transformers 4 returns the tensor itself."""
    return F.normalize(getattr(output, "pooler_output", output), dim=1)


def prompts_for(request: Request) -> tuple[list[str], list[str]]:
    """The classes' names, and a sentence for each."""
    template = PROMPT if request.options.prompt is None else request.options.prompt
    if "{}" not in template:
        raise InputError(f"the prompt needs {{}} where the class goes, as in '{PROMPT}'")
    names = request.classes or request.data_classes() or ()
    if len(names) < 2 or (not request.classes and all(name.isdecimal() for name in names)):
        raise InputError(
            f"'{request.spec.model}' has no trained head, and needs the names of two or more classes to "
            "classify zero-shot; name the data's class folders, or give --classes"
        )
    names, words = _spelt_out(names)
    if repeated := [word for word, count in Counter(words).items() if count > 1]:
        raise InputError(f"several classes are called '{repeated[0]}'; tell them apart in --classes")
    return names, [template.replace("{}", word) for word in words]


def _spelt_out(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """A WordNet id becomes its first synonym, or its definition where two classes share that."""
    ids = [match[1] for name in names if (match := _WORDNET.fullmatch(name))]
    if len(ids) < len(names):
        return list(names), [name.replace("_", " ") for name in names]
    from timm.data import ImageNetInfo

    describe = ImageNetInfo().label_name_to_description  # it knows every subset's ids
    try:
        synonyms = [describe(each) for each in ids]
    except KeyError as error:
        raise InputError(f"{error} is no WordNet id of ImageNet; name the classes with --classes") from error
    words = [each.partition(",")[0] for each in synonyms]
    counts = Counter(words)
    return [f"{each} {text}" for each, text in zip(ids, synonyms, strict=True)], [
        word if counts[word] == 1 else describe(each, detailed=True)
        for each, word in zip(ids, words, strict=True)
    ]
