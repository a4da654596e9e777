"""Describes model architectures as data, without torch.

blocks.py has the building blocks, such as attention and the MLP. Each file in families/ turns a family's config.json
into a Description made of them, which any runner can execute.
"""
