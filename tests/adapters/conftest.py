import pytest

from support.loras import save_lora
from support.models import copy_tokenizer, save_tiny


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A folder with a base model and four adapters, PEFT's model for each, and each adapter's folder."""
    folder = tmp_path_factory.mktemp("tuned")
    models = {None: (base := save_tiny(folder / "base", attention_bias=True))}
    copy_tokenizer(folder / "base")
    for seed, (name, options) in enumerate(
        {
            "all": {"r": 19},
            "two": {"target_modules": ["q_proj", "v_proj"], "use_rslora": True},
            "mixed": {"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"layers.1.mlp.down_proj": 20}},
            "head": {"target_modules": ["lm_head", "o_proj"]},
        }.items()
    ):
        models[name] = save_lora(folder / name, base, seed, **options)
    return folder, models, {name: folder / name for name in models if name}
