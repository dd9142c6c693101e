"""The rules by which transformers and PEFT load their own files. distckpt asks them, and knows no model itself.

Neither library is imported unless the model is one of its own.
"""
