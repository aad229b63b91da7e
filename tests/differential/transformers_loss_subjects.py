from types import SimpleNamespace

import torch
from subject import Subject
from transformers import PreTrainedConfig, PreTrainedModel, Trainer
from transformers.loss import loss_utils

from helpers import DEVICE, randn

CLASSES, WIDTH = 11, 8
FUNCTIONS = ("torch.nn.functional.cross_entropy", "transformers.loss.loss_utils.fixed_cross_entropy")


class CausalLoss(torch.nn.Module):
    def forward(self, logits, labels):
        return loss_utils.LOSS_MAPPING["ForCausalLM"](logits, labels, CLASSES, num_items_in_batch=3)


class CappedHead(PreTrainedModel):
    def __init__(self):
        super().__init__(PreTrainedConfig())
        self.lm_head, self.loss_type = torch.nn.Linear(WIDTH, CLASSES), "ForCausalLM"

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, hidden, labels):
        logits = torch.tanh(self.lm_head(hidden) / 2) * 2
        return {"loss": self.loss_function(logits, labels, CLASSES, num_items_in_batch=3), "logits": logits}


class TrainersLoss(torch.nn.Module):
    """`Trainer.compute_loss`, with just what it reads of a trainer, so that the layer can be copied and pickled."""

    def __init__(self):
        super().__init__()
        self.model, self.accelerator = CappedHead(), None
        self.label_smoother = self.compute_loss_func = self.model_accepts_loss_kwargs = None
        self.args = SimpleNamespace(average_tokens_across_devices=False)

    def forward(self, hidden, labels):
        return Trainer.compute_loss(self, self.model, {"hidden": hidden, "labels": labels})


def sequences(width, dtype=torch.float32):
    return lambda: (randn(2, 3, width, dtype=dtype), torch.tensor([[4, -100, 10], [0, 0, 7]], device=DEVICE))


SUBJECTS = {
    "Transformers' loss": Subject(
        "cross_entropy", CausalLoss, sequences(CLASSES, torch.bfloat16), torch.bfloat16, FUNCTIONS
    ),
    "a head in Trainer's step": Subject(
        "linear_cross_entropy", TrainersLoss, sequences(WIDTH), functions=(*FUNCTIONS, "torch.nn.functional.linear")
    ),
}
