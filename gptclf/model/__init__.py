"""The base GPT, its tokenizer and the classifiers that sit on it. Tensors in, tensors out."""
