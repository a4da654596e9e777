"""Any model that has no description of ours, on the modules of Hugging Face transformers."""
