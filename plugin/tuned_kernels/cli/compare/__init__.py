"""`tuned-kernels compare` runs the user's job with the plugin off and then on, and sets the runs side by side.

Three kinds of process take part. The command runs `job`, `losses` and `summary`. It starts each run under a `keeper`,
which kills the job at the end. The job's own processes load `observers` and `recorder`, and answer in `messages`.
"""
