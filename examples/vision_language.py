"""Train a tiny LLaVA on packed conversations, each with none to several images.

The loss is the mean over all ranks' answer tokens, which the plan counts with no communication.
"""

from typing import Any

import torch
import toy_data
from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

import wdsray

SIDE, PATCHES, IMAGE = 16, 4, 256  # An image's pixels a side, its tokens, and their id.
FLOATS = wdsray.image.Normalize(0.5, 0.25)


def tokenize(sample: dict[str, Any]) -> dict[str, Any]:
    """Bytes stand in for a tokenizer. Only the answer has labels."""
    question, answer = (list(sample["json"][turn].encode()) for turn in ("question", "answer"))
    prompt = [IMAGE] * PATCHES * len(sample["images"]) + question
    labels = [-100] * len(prompt) + answer
    return {"input_ids": prompt + answer, "labels": labels, "pixel_values": sample["images"]}


def conversations() -> wdsray.Samples:
    talks = wdsray.read(toy_data.conversations()).select("json", images="*.jpg")
    talks = talks.decode(image=wdsray.image.CenterCrop(SIDE)).map(tokenize)
    talks = talks.with_column("tokens", lambda talk: len(talk["input_ids"]))
    return talks.with_column("answers", lambda talk: sum(n >= 0 for n in talk["labels"]))


def packed() -> wdsray.Batches:
    return conversations().shuffle().batch_packed("tokens", 256, rows=2, limits={"*.jpg.count": 8})


def small_model() -> LlavaForConditionalGeneration:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    vision = CLIPVisionConfig(image_size=SIDE, patch_size=SIDE // 2, num_attention_heads=2, **shape)
    text = LlamaConfig(vocab_size=IMAGE + 1, num_attention_heads=2, **shape)
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    return LlavaForConditionalGeneration(config)


def loss_of(model: Any, batch: dict[str, Any], answers: float) -> torch.Tensor:
    """Without a cache or a mask, the model attends only within what `position_ids` marks."""
    tokens = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
    images = batch["pixel_values"] if len(batch["pixel_values"]) else None
    return model(**tokens, pixel_values=images, use_cache=False, num_items_in_batch=answers).loss


def main(epochs: int = 4, world_size: int = 1) -> None:
    model, loader = small_model(), packed().loader(image_format=FLOATS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        for batch in loader:
            # DDP would average the ranks' gradients, so each takes its part of the total.
            loss = loss_of(model, batch, loader.info.total_of("answers") / world_size)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}  loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
