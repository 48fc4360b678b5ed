"""Sentence encoders, which sentence-transformers loads and runs."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor

from fedcl.core.hub import file_digest
from fedcl.data.encoder.checkpoint import WEIGHTS, Checkpoint

_MODULES = "modules.json"
_FILES = (
    _MODULES,
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model")


def recipe_files(checkpoint: Checkpoint) -> dict[str, str]:
    """The digest of every file that decides a text's features, by its name in the checkpoint."""
    if "vocab_size" not in checkpoint.settings("config.json"):
        raise checkpoint.unusable("the rows are text, and it has no vocabulary")
    names = ["config.json", WEIGHTS, *_FILES]
    names += ["tokenizer.json"] if checkpoint.find("tokenizer.json") else _VOCABULARIES
    for folder in _module_folders(checkpoint):
        names += [f"{folder}/config.json", f"{folder}/{WEIGHTS}"]
    return {name: file_digest(path) for name in names if (path := checkpoint.find(name))}


def _module_folders(checkpoint: Checkpoint) -> list[str]:
    modules = checkpoint.settings(_MODULES) if checkpoint.find(_MODULES) else []
    try:
        kinds = {str(PurePosixPath(module["path"])): str(module["type"]) for module in modules}
    except (LookupError, TypeError) as error:
        raise checkpoint.unusable(f"its {_MODULES} is incomplete ({error!r})") from None
    for folder, kind in kinds.items():
        if not kind.startswith("sentence_transformers."):
            raise checkpoint.unusable(f"it needs the code of '{kind}', which is never run")
        if kind.endswith(".Dense"):
            checkpoint.file(f"{folder}/{WEIGHTS}")  # Without it, the library would read a pickle.
    return [folder for folder in kinds if folder != "."]


@dataclass(frozen=True)
class TextModel:
    """A loaded `SentenceTransformer`."""

    network: Any

    def __call__(self, texts: list[str]) -> Tensor:
        """Each text's features, and a last column that is 1 if the text was cut.

        The column goes into the cache with the features, so a cut is known without the model.
        """
        network = self.network
        features = network.encode(
            texts, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
        )
        prompt = network.prompts.get(network.default_prompt_name) or ""
        limit = network.max_seq_length
        prompted = [prompt + text for text in texts]
        tokens = network.tokenizer(prompted, truncation=True, max_length=limit + 1)["input_ids"]
        is_cut = torch.tensor([[len(row) > limit] for row in tokens], device=features.device)
        return torch.cat([features.float(), is_cut.float()], 1)


@lru_cache(maxsize=1)
def text_model(
    checkpoint: Checkpoint, digest: str, max_tokens: int | None, recipe: int, device: torch.device
) -> TextModel:
    """The `digest` keeps a model whose files were replaced apart from the one in memory."""
    recipe_files(checkpoint)  # The library reads the folder that these are downloaded to.
    with checkpoint.loading():
        from sentence_transformers import SentenceTransformer

        network = SentenceTransformer(
            str(checkpoint.folder),
            device=str(device),
            local_files_only=True,
            trust_remote_code=False,
            model_kwargs={"use_safetensors": True},
        )
        if recipe == 1:
            network = _with_first_recipe(network, checkpoint)
    transformer = network.transformers_model
    checkpoint.model(torch.device("cpu"), type(transformer).__name__)  # which misses no tensor
    if network.tokenizer.pad_token is None:  # as in GPT-2. Padding is masked, so any token does.
        network.tokenizer.pad_token = network.tokenizer.eos_token
    longest = max_tokens or int(network.max_seq_length or _positions(transformer))
    network.max_seq_length = min(longest, _positions(transformer))
    return TextModel(network.float())


def _positions(transformer: Any) -> int:
    """How many tokens fit. RoBERTa and MPNet count their positions from after the padding's."""
    table = getattr(getattr(transformer, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    listed: int = getattr(transformer.config, "max_position_embeddings", 1 << 20)
    return listed if padding is None else listed - int(padding) - 1


def _with_first_recipe(network: Any, checkpoint: Checkpoint) -> Any:
    """Recipe 1 took the first token or the mean of all, scaled it to length 1, and did no more."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    name = "1_Pooling/config.json"
    stated = checkpoint.settings(name) if checkpoint.find(name) else {}
    first = stated.get("pooling_mode_cls_token") or stated.get("pooling_mode") == "cls"
    pooling = Pooling(network[0].get_embedding_dimension(), "cls" if first else "mean")
    modules = [network[0], pooling, Normalize()]
    return SentenceTransformer(modules=modules, device=str(network.device))
