"""Put our default layer in place of every linear layer of a pretrained model, and score it.

    python pretrained.py PROGRAM TEXT MODEL...

The models are those of `transformers`. A causal one predicts each next token, and an
encoder-decoder the second half of a window from the first. An encoder fills in every fourth token.
"""

import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

WINDOW = 512
SCORED_TOKENS = 8000
MASKED_EVERY = 4

Layer = Callable[[Tensor], Tensor]


class Ours:
    """The process that holds our layers."""

    def __init__(self, program: str) -> None:
        self.child = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.numbers = count()

    def send(self, number: int, matrix: Tensor, more: int = 0) -> None:
        assert self.child.stdin
        header = np.array([number, more, *matrix.shape], dtype=np.uint64)
        self.child.stdin.write(header.tobytes())
        self.child.stdin.write(matrix.contiguous().numpy().tobytes())
        self.child.stdin.flush()

    def layer(self, module: torch.nn.Module, more: int) -> Layer:
        """The next `more` layers share its input."""
        weight = module.weight if isinstance(module, Conv1D) else module.weight.T
        number = next(self.numbers)
        self.send(number, weight.detach(), more)

        def forward(x: Tensor) -> Tensor:
            assert self.child.stdout
            self.send(number, x.flatten(0, -2))
            output = torch.empty(*x.shape[:-1], weight.shape[1])
            output.view(-1).numpy()[:] = np.frombuffer(
                self.child.stdout.read(output.nbytes), dtype=np.float32
            )
            return output if module.bias is None else output + module.bias

        return forward


def load(name: str) -> tuple[torch.nn.Module, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    """The model, and what gives its logits and their targets for a window."""
    config = transformers.AutoConfig.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def causal(ids: Tensor) -> tuple[Tensor, Tensor]:
        return model(ids[None]).logits[0, :-1], ids[1:]

    def continued(ids: Tensor) -> tuple[Tensor, Tensor]:
        given, rest = ids.chunk(2)
        return model(given[None], labels=rest[None]).logits[0], rest

    def masked(ids: Tensor) -> tuple[Tensor, Tensor]:
        ids, hidden = ids.clone(), slice(2, -1, MASKED_EVERY)
        ids[0], ids[-1] = tokenizer.cls_token_id, tokenizer.sep_token_id
        targets = ids[hidden].clone()
        ids[hidden] = tokenizer.mask_token_id
        return model(ids[None]).logits[0, hidden], targets

    if config.is_encoder_decoder:
        kind, predict = transformers.AutoModelForSeq2SeqLM, continued
    elif tokenizer.mask_token_id is not None:
        kind, predict = transformers.AutoModelForMaskedLM, masked
    else:
        kind, predict = transformers.AutoModelForCausalLM, causal
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    return model, predict


def siblings(model: torch.nn.Module, run: Callable[[], object]) -> list[list[torch.nn.Module]]:
    """The linear layers, in groups of one parent that `run` gives one input, as in the twins."""
    inputs: dict[torch.nn.Module, Tensor] = {}
    kinds = (torch.nn.Linear, Conv1D)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, kinds)}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
        for layer in layers.values()
    ]
    run()
    for hook in hooks:
        hook.remove()
    groups = defaultdict(list)
    for name, layer in layers.items():
        groups[name.rpartition(".")[0], id(inputs.get(layer, layer))].append(layer)
    return list(groups.values())


def measure(program: str, text: str, name: str) -> None:
    model, predict = load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)
    ours = Ours(program)
    forwards = {
        module: (module.forward, ours.layer(module, len(group) - 1 - place))
        for group in siblings(model, lambda: predict(ids[:WINDOW]))
        for place, module in enumerate(group)
    }
    scored, divergence, loss = 0, 0.0, 0.0
    for window in ids.split(WINDOW):
        results = []
        for choice in range(2):
            for module, pair in forwards.items():
                module.forward = pair[choice]
            logits, targets = predict(window)
            results.append(logits.log_softmax(-1))
        exact, rounded = results
        divergence += float((exact.exp() * (exact - rounded)).sum())
        loss += float((exact - rounded).gather(1, targets[:, None]).sum())
        scored += len(targets)
        if scored >= SCORED_TOKENS:
            break
    ours.child.communicate()
    change = math.expm1(loss / scored)
    print(f"| {name} | {scored} | {divergence / scored:.4f} | {change:+.2%} |", flush=True)


def main() -> None:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    program, text, *names = sys.argv[1:]
    print("| Model | Tokens | KL | Perplexity |\n|---|---|---|---|")
    for name in names:
        measure(program, Path(text).read_text(), name)


if __name__ == "__main__":
    main()
