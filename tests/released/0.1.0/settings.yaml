warmup_steps: 5
route: always
include: ["torch.*", "triton.autotune"]
exclude: "*.embedding, *.embedding_bag"
table: none
tune_budget_s: 2.5
sync_timeout_s: 90
strict: true
report: ~/reports
