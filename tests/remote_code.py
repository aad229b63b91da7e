"""A Transformers model whose code comes from its own folder."""

import textwrap

import transformers

from helpers import DEVICE


def remote_model(code, folder, monkeypatch):
    """`code` defines NovelConfig and NovelModel. Its module is named after the folder, so each needs a new one."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder.parent / "modules"))
    folder.mkdir()
    (folder / "novel.py").write_text(textwrap.dedent(code))
    classes = '{"AutoConfig": "novel.NovelConfig", "AutoModel": "novel.NovelModel"}'
    (folder / "config.json").write_text(f'{{"model_type": "novel", "auto_map": {classes}}}')
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return transformers.AutoModel.from_config(config, trust_remote_code=True).to(DEVICE)
