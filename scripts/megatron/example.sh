#!/usr/bin/env bash
# Train a tiny GPT on two ranks with megatron-core 0.21. Arguments go to Megatron, after those of tiny_gpt.args.
# With fewer than two GPUs it runs on the CPU, with the kernels in Triton's interpreter.
set -euo pipefail
here="$(dirname "$0")"
read -r -d '' -a flags < <(grep -v '^#' "$here/../../configs/megatron/tiny_gpt.args") || true
if ! python -c 'import sys, importlib.util; sys.exit(not importlib.util.find_spec("megatron.training"))' 2>/dev/null; then
    echo "The example needs megatron-core 0.21, on Python 3.12: pip install '.[megatron]'" >&2
    exit 1
fi
script=("$here/pretrain_gpt.py")
if ! python -c 'import sys, torch; sys.exit(torch.cuda.device_count() < 2)'; then
    echo "There are not two GPUs, so the example runs on the CPU." >&2
    export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
    script=("$here/on_cpu.py" "${script[@]}")
fi
export CUDA_DEVICE_MAX_CONNECTIONS=1
exec torchrun --standalone --nproc-per-node 2 "${script[@]}" "${flags[@]}" "$@"
