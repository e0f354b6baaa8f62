"""The pretrained GPT: its decoder, its checkpoint and its tokenizer. Start with gpt.py."""
