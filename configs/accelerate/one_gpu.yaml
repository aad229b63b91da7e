# accelerate launch --config_file configs/accelerate/one_gpu.yaml train.py
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: bf16
num_processes: 1
use_tuned_kernels: true
