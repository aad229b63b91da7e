"""The patches that teach the frameworks our flags, and our keys in their files."""

from functools import partial

from tuned_kernels.patching.registry import Registry
from tuned_kernels.settings import flags, keys
from tuned_kernels_patches.arguments import megatron, transformers, trl
from tuned_kernels_patches.arguments.accelerate import accelerate_config


def register(registry: Registry, on_flags: flags.Act, on_keys: keys.Act) -> None:
    """`on_flags` is told of our flags as they are parsed, and `on_keys` of our keys in a file that a script reads."""
    offer = registry.offer_once_imported
    offer("accelerate.config", "accelerate.commands.config.config_args:load_config_from_file", accelerate_config)

    offer(
        "megatron.arguments", "megatron.training.arguments:add_megatron_arguments", partial(megatron.parser, on_flags)
    )
    offer("megatron.yaml", "megatron.training.yaml_arguments:load_yaml", partial(megatron.yaml_file, on_keys))

    parser = "transformers.hf_argparser:HfArgumentParser"
    offer("transformers.arguments", f"{parser}.parse_known_args", partial(transformers.command_line, on_flags))
    offer("transformers.arguments.file", f"{parser}.parse_dict", partial(transformers.dictionary, on_keys))

    parser = "trl.scripts.utils:TrlParser"  # its base is TRL's own copy of `HfArgumentParser`
    offer("trl.arguments", f"{parser}.parse_known_args", partial(trl.command_line, on_flags, on_keys))
    offer("trl.arguments.file", f"{parser}.parse_dict", partial(transformers.dictionary, on_keys))
    offer("trl.arguments.config", f"{parser}.set_defaults_with_config", trl.config_file)
