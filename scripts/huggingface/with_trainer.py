"""A `Trainer` script that knows nothing of the plugin.

python scripts/huggingface/with_trainer.py --output_dir out --max_steps 6 --use-tuned-kernels

The model is tiny. With `--real_size` it has Qwen3-0.6B's shape, and a batch of 8 has 16,384 tokens:

tuned-kernels compare -- python scripts/huggingface/with_trainer.py --output_dir out --real_size
"""

from transformers import HfArgumentParser, Trainer, TrainingArguments

from tiny_task import Task, pad_to_longest


def main() -> None:
    task, arguments = HfArgumentParser((Task, TrainingArguments)).parse_args_into_dataclasses()
    trainer = Trainer(task.model(), arguments, pad_to_longest, task.samples())
    trainer.train(arguments.resume_from_checkpoint)
    trainer.save_state()

    # A gloo thread that outlives the interpreter aborts it, and torch can deadlock if DDP is the last to hold a group.
    accelerator = trainer.accelerator
    del trainer
    accelerator.free_memory()
    accelerator.end_training()


if __name__ == "__main__":
    main()
