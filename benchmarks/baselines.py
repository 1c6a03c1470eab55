"""What we are measured against: the published script's way, a tuned stock model, ONNX Runtime."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

BATCH_SIZE, PREDICTION_BATCH_SIZE, MAX_LENGTH = 32, 64, 128


def split_chunks(items: Sequence[int], size: int) -> list[Sequence[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Stock:
    """An unchanged transformers model, fed embeddings."""

    def __init__(self, directory: Path, device: torch.device, **options: Any) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(directory)
        model = AutoModelForSequenceClassification.from_pretrained(
            directory, use_kernels=False, **options
        )
        self.model: Any = model.to(device).eval().requires_grad_(False)
        self.config: Any = model.config
        self.device = device
        self.matrix: Tensor = self.model.get_input_embeddings().weight

    def tokenize(self, texts: Sequence[str], indices: Sequence[int]) -> Any:
        chosen = [texts[index] for index in indices]
        return self.tokenizer(
            chosen, truncation=True, padding=True, max_length=MAX_LENGTH, return_tensors="pt"
        ).to(self.device)

    def order(self, texts: Sequence[str]) -> list[int]:
        return list(range(len(texts)))

    def logits(self, inputs: Any) -> Tensor:
        logits: Tensor = self.model(inputs["input_ids"], inputs["attention_mask"]).logits
        return logits

    @torch.no_grad()
    def predict(self, texts: Sequence[str]) -> list[int]:
        classes = torch.empty(len(texts), dtype=torch.long)
        for indices in split_chunks(self.order(texts), PREDICTION_BATCH_SIZE):
            classes[list(indices)] = self.logits(self.tokenize(texts, indices)).argmax(1).cpu()
        return classes.tolist()

    def _train(
        self,
        texts: Sequence[str],
        labels: Tensor,
        order: Sequence[int],
        trained: Tensor,
        embed: Callable[[Tensor], Tensor],
    ) -> None:
        optimizer = torch.optim.Adam([trained], 1e-3)
        for indices in split_chunks(order, BATCH_SIZE):
            inputs = self.tokenize(texts, indices)
            outputs = self.model(
                inputs_embeds=embed(inputs["input_ids"]), attention_mask=inputs["attention_mask"]
            )
            targets = labels[list(indices)].to(trained.device)
            optimizer.zero_grad()
            F.cross_entropy(outputs.logits.float(), targets).backward()
            optimizer.step()
        trained.detach().cpu()  # Waits for a GPU to finish.


class Reference(Stock):
    """fp32, dropout, random padded batches, and Adam over the whole matrix."""

    def epoch(self, texts: Sequence[str], labels: Tensor, ids: Tensor) -> None:
        trainable_mask = torch.zeros_like(self.matrix[:, :1]).index_fill(
            0, ids.to(self.matrix.device), 1
        )
        shift = torch.zeros_like(self.matrix, requires_grad=True)
        order = random.Random(0).sample(range(len(texts)), len(texts))
        self.model.train()
        self._train(
            texts,
            labels,
            order,
            shift,
            lambda x: F.embedding(x, self.matrix + trainable_mask * shift),
        )
        self.model.eval()


class Tuned(Stock):
    """Eager attention, length-sorted batches, only the trainable rows, and bf16 where native."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        super().__init__(
            directory, device, dtype=self.precision_for(device), attn_implementation="eager"
        )

    @staticmethod
    def precision_for(device: torch.device) -> torch.dtype:
        """Emulated bf16 is several times slower than fp32, and would be a straw man."""
        cpu = torch.cpu.get_capabilities()
        has_bf16 = device.type == "cuda" or cpu.get("avx512_bf16") or cpu.get("amx_bf16")
        return torch.bfloat16 if has_bf16 else torch.float32

    def order(self, texts: Sequence[str]) -> list[int]:
        lengths = [len(ids) for ids in self.tokenizer(list(texts))["input_ids"]]
        return sorted(range(len(texts)), key=lengths.__getitem__)

    def epoch(self, texts: Sequence[str], labels: Tensor, ids: Tensor) -> None:
        slots = torch.zeros(len(self.matrix), dtype=torch.long)
        slots[ids] = torch.arange(1, len(ids) + 1)
        slots = slots.to(self.matrix.device)
        shift = torch.zeros(
            len(ids) + 1, self.matrix.shape[1], device=slots.device, requires_grad=True
        )

        def embed(tokens: Tensor) -> Tensor:
            moved = self.matrix[tokens] + F.embedding(slots[tokens], shift, padding_idx=0)
            return moved.to(self.matrix.dtype)

        self._train(texts, labels, self.order(texts), shift, embed)


def export_int8(directory: Path, temporary_directory: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    stock = Stock(directory, torch.device("cpu"), dtype=torch.float32, attn_implementation="eager")
    names, example = ["input_ids", "attention_mask"], stock.tokenize(["a b c", "a"], [0, 1])
    torch.onnx.export(
        stock.model,
        tuple(example[name] for name in names),
        temporary_directory / "fp32.onnx",
        input_names=names,
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in names},
        dynamo=False,
    )
    # Seven-bit weights, as ONNX Runtime advises for processors without VNNI.
    narrow = not any("vnni" in key and has for key, has in torch.cpu.get_capabilities().items())
    quantize_dynamic(
        temporary_directory / "fp32.onnx",
        temporary_directory / "int8.onnx",
        per_channel=True,
        reduce_range=narrow,
    )


class OnnxInt8(Tuned):
    """What `export_int8` left in `temporary_directory`, on the same batches of similar length."""

    def __init__(self, directory: Path, temporary_directory: Path) -> None:
        from onnxruntime import InferenceSession

        self.tokenizer = AutoTokenizer.from_pretrained(directory)
        self.config, self.device = AutoConfig.from_pretrained(directory), torch.device("cpu")
        self.session = InferenceSession(temporary_directory / "int8.onnx")

    def logits(self, inputs: Any) -> Tensor:
        feed = {
            session_input.name: inputs[session_input.name].numpy()
            for session_input in self.session.get_inputs()
        }
        return torch.from_numpy(self.session.run(None, feed)[0])
