# accelerate launch --config_file configs/accelerate/ddp.yaml --num_processes 8 train.py
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
tuned_kernels:
  warmup_steps: 3
  report: tuned-kernels-reports
