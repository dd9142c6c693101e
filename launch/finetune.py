"""Fine-tune a language model with Hugging Face's Trainer. Kill it at any time: the same command continues bit for bit.

torchrun --standalone --nproc-per-node 2 launch/finetune.py --folder tuned
distckpt export tuned my-model
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from model import digest
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

from distckpt.integrations.transformers import Trainer  # instead of `from transformers import Trainer`


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--folder", default="tuned", help="where checkpoints go")
    add("--model", default="distilbert/distilgpt2", help="a causal language model: its name on the Hub, or a folder")
    add("--steps", type=int, default=100, help="train until this step")
    add("--every", type=int, default=20, help="steps between checkpoints")
    add("--text", type=Path, help="a file to train on; by default Python's language reference")
    add("--context", type=int, default=64, help="tokens in a sample")
    add("--batch-size", type=int, default=2, help="per rank")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text must be a file, and {args.text} is none")
    return args


def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.context:
        raise SystemExit(f"the text has {len(tokens)} tokens, and a sample needs {args.context}")

    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            args.folder,
            max_steps=args.steps,
            save_steps=args.every,
            save_total_limit=2,
            per_device_train_batch_size=args.batch_size,
            logging_steps=10,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.context, args.context)],
        data_collator=default_data_collator,
        processing_class=tokenizer,
    )
    trainer.train()
    if trainer.is_world_process_zero():
        print("final weights", digest(trainer.model.state_dict()))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
