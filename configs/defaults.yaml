# Every setting at its default. Copy it, change what you need, and run:
#   tuned-kernels launch --config FILE -- python train.py
warmup_steps: 3
route: auto
include: ["*"]
exclude: []
tune_budget_s: 30
sync_timeout_s: 60
strict: false
fuse_head: auto
# table: /shared/tuned-kernels/table.json
# report: reports
