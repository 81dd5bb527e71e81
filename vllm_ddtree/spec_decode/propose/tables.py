"""The drafter's tables that token ids index. An id past the end of one would kill the engine."""

import torch
from torch import nn
from vllm.config import ModelConfig

_ANOTHER = "the checkpoint is damaged, or was made for another model"


def embedding_of(drafter: nn.Module) -> nn.Module | None:
    """Its own, or else the target's."""
    return getattr(getattr(drafter, "model", None), "embed_tokens", None)


def num_readable_tokens(drafter: nn.Module, config: ModelConfig) -> int:
    """Its heads' tables go by its config, but its embedding may be the target's."""
    size = config.get_vocab_size()
    return min(size, getattr(embedding_of(drafter), "num_embeddings", size))


def check_vocabulary_map(drafter: nn.Module, config: ModelConfig) -> None:
    if (offsets := getattr(drafter, "draft_id_to_target_id", None)) is None:
        return
    tokens = offsets + torch.arange(len(offsets), device=offsets.device)
    size = config.get_vocab_size()
    if columns := ((tokens < 0) | (tokens >= size)).nonzero().flatten().tolist():
        raise ValueError(
            f"d2t of the drafter {config.model} maps its token {columns[0]} to "
            f"{int(tokens[columns[0]])}, but the vocabulary is 0 to {size - 1}; {_ANOTHER}"
        )


def check_embedded(what: str, token: int, embedding: nn.Module | None, config: ModelConfig) -> None:
    """For a token that no other could stand in for."""
    size = getattr(embedding, "num_embeddings_padded", None)
    if size is not None and token >= size:
        raise ValueError(
            f"{what} of the drafter {config.model} is {token}, but the embedding that it reads "
            f"has tokens 0 to {embedding.num_embeddings - 1}; {_ANOTHER}"  # type: ignore[union-attr]
        )
